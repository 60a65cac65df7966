# The image that the Dockerfile builds.
image: ""
imagePullSecrets: []

# The Kubernetes namespaces that run engines, which must exist. Each gets a feed, credentials for its engines, and the
# registry's namespace of the same name. The default is the release's.
namespaces: []

# With endpoints, the registry is a Deployment of stateless replicas. Without, it is one pod with an embedded etcd on a volume.
etcd:
  endpoints: []
  replicas: 3
  # A Secret with ca.crt, for TLS.
  caSecret: ""
  # A Secret with tls.crt and tls.key, for mutual TLS.
  clientSecret: ""
  # A Secret with username and password.
  loginSecret: ""
storage:
  # Twice --quota-bytes, and 1 GiB more.
  size: 10Gi
  className: ""

tls:
  # A Secret with tls.crt and tls.key for RELEASE.NAMESPACE.svc, and the PEM text of its CA.
  # Without them the chart makes a certificate that lasts ten years, and keeps it across upgrades.
  secret: ""
  ca: ""

# More rules for serve --service-accounts, such as {name: gateway/proxy, role: router, namespaces: [llm]}.
serviceAccounts: []
# A Secret with the tokens.yaml of `kvregistry token`, for clients without a service account.
tokensSecret: ""

registry:
  # More flags of `kvregistry serve`.
  args: []
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  # More of the pod's spec, such as nodeSelector, tolerations or priorityClassName.
  pod: {}

feed:
  enabled: true
  # More flags of `kvregistry feed`, for every namespace and for some, as in argsIn: {llm: [--pairing=label]}.
  args: []
  argsIn: {}
  # Such as KVREGISTRY_FEED_WORKER_API_KEY, from a Secret in the engines' namespace.
  env: []
  # Takes the engines on a cordoned node out of routing. The feeds may then list nodes.
  followCordons: false
  # Has the API server refuse any change by a feed but that of its two labels. Installing it needs rights on the whole cluster.
  admissionPolicy: true
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  pod: {}

networkPolicy:
  enabled: true
  # Peers that may reach the registry, besides its own namespace, those of the engines and that of Prometheus.
  from: []

# Objects for the Prometheus Operator.
monitoring:
  enabled: false
  # Where Prometheus runs, and the labels by which it selects monitors and rules.
  namespace: monitoring
  labels: {}
  # A Secret whose key `token` is a router token from tokensSecret, for the findings by namespace.
  tokenSecret: ""
  # The text of deploy/prometheus/alerts.yaml and of deploy/grafana/kvregistry.json, as --set-file gives it.
  rules: ""
  dashboard: ""
