# Three etcd members and two replicas, which need a certificate and a token before they start:
#
#   docker compose run --rm cert
#   export KVREGISTRY_TOKEN=$(docker compose run --rm -T token --name ops --role admin --namespace '*')
#   docker compose up --wait
#   docker compose cp registry-0:/etc/kvregistry/tls/ca.crt .
#   KVREGISTRY_CA_CERT=ca.crt KVREGISTRY_SERVER=https://127.0.0.1:7600,https://127.0.0.1:7601 kvregistry status
#
# etcd has no password or TLS here, and only the replicas can reach it.
name: kvregistry

x-etcd: &etcd
  image: gcr.io/etcd-development/etcd:v3.7.4
  restart: unless-stopped
  networks: [etcd]
  entrypoint:
    - etcd
    - --data-dir=/var/lib/etcd
    - --listen-client-urls=http://0.0.0.0:2379
    - --listen-peer-urls=http://0.0.0.0:2380
    - --initial-cluster=etcd-0=http://etcd-0:2380,etcd-1=http://etcd-1:2380,etcd-2=http://etcd-2:2380
    # The registry reads no history, and etcd keeps all of it unless told otherwise.
    - --auto-compaction-retention=5m
    - --quota-backend-bytes=4294967296
  healthcheck:
    test: [CMD, etcdctl, "--endpoints=http://127.0.0.1:2379", endpoint, health]
    interval: 5s
    timeout: 10s
    start_period: 30s

x-image: &image
  build: .
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-replica: &replica
  <<: *image
  restart: unless-stopped
  networks: [default, etcd]
  command:
    - serve
    - --listen=0.0.0.0:7600
    - --etcd-endpoints=http://etcd-0:2379,http://etcd-1:2379,http://etcd-2:2379
    - --tokens=/etc/kvregistry/tokens.yaml
    - --tls-cert=/etc/kvregistry/tls/tls.crt
    - --tls-key=/etc/kvregistry/tls/tls.key
  volumes: ["tokens:/etc/kvregistry:ro"]
  depends_on:
    etcd-0: {condition: service_healthy}
    etcd-1: {condition: service_healthy}
    etcd-2: {condition: service_healthy}
  healthcheck:
    # Alpine's wget takes no CA file, and this request has no secret.
    test: [CMD, wget, -q, -O, "-", --no-check-certificate, "https://127.0.0.1:7600/readyz"]
    interval: 5s
    timeout: 3s
    start_period: 30s

services:
  etcd-0:
    <<: *etcd
    command: [--name=etcd-0, "--advertise-client-urls=http://etcd-0:2379", "--initial-advertise-peer-urls=http://etcd-0:2380"]
    volumes: ["etcd-0:/var/lib/etcd"]
  etcd-1:
    <<: *etcd
    command: [--name=etcd-1, "--advertise-client-urls=http://etcd-1:2379", "--initial-advertise-peer-urls=http://etcd-1:2380"]
    volumes: ["etcd-1:/var/lib/etcd"]
  etcd-2:
    <<: *etcd
    command: [--name=etcd-2, "--advertise-client-urls=http://etcd-2:2379", "--initial-advertise-peer-urls=http://etcd-2:2380"]
    volumes: ["etcd-2:/var/lib/etcd"]
  registry-0:
    <<: *replica
    ports: ["127.0.0.1:7600:7600"]
  registry-1:
    <<: *replica
    ports: ["127.0.0.1:7601:7600"]
  # Prints a new token and stores its hash. Running replicas take it within a second.
  token:
    <<: *image
    profiles: [tools]
    network_mode: none
    entrypoint: [kvregistry, token, --file=/etc/kvregistry/tokens.yaml]
    volumes: ["tokens:/etc/kvregistry"]
  # Makes or renews the certificate. Its arguments are further names by which clients reach the replicas.
  cert:
    <<: *image
    profiles: [tools]
    network_mode: none
    entrypoint: [kvregistry, cert, --dir=/etc/kvregistry/tls, registry-0, registry-1]
    volumes: ["tokens:/etc/kvregistry"]

networks:
  etcd: {internal: true}

volumes:
  etcd-0:
  etcd-1:
  etcd-2:
  tokens:
