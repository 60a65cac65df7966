# Takes requests on port 8080, asks the endpoint picker on this machine where each should go, and sends it there.
static_resources:
  listeners:
    - address:
        socket_address: {address: 0.0.0.0, port_value: 8080}
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: llm-d
                route_config:
                  virtual_hosts:
                    - name: engines
                      domains: ["*"]
                      # A generation has no deadline, and ends after five minutes of silence.
                      routes: [{match: {prefix: /}, route: {cluster: picked, timeout: 0s, idle_timeout: 300s}}]
                http_filters:
                  - name: picker
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: picker}
                      message_timeout: 300s
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        response_body_mode: FULL_DUPLEX_STREAMED
                        response_trailer_mode: SEND
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
  clusters:
    - name: picker
      # Each request is one stream to the picker, and Envoy's default allows only 1,024.
      circuit_breakers: &unlimited
        thresholds: [{max_connections: 65536, max_pending_requests: 65536, max_requests: 65536}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      load_assignment:
        cluster_name: picker
        endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: 127.0.0.1, port_value: 9002}}}}]}]
    - name: picked
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      circuit_breakers: *unlimited
      original_dst_lb_config: {use_http_header: true, http_header_name: x-gateway-destination-endpoint}
