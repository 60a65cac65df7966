# The routes, and the schemas that no Go type has. `go generate ./api` adds the other schemas, and writes openapi.json.
openapi: "3.1.0"
info:
  title: kvregistry
  version: "1"
  summary: Metadata and discovery for LLM serving where prefill and decode run on separate engines.
  description: >-
    The schemas give the canonical forms. The server also reads numbers in quotes, enums and UUIDs in any letter case, and nulls
    and empty parameters as absent. It refuses unknown fields and parameters. Clients should ignore fields and events that they do
    not know.
  license:
    name: Apache 2.0
    identifier: Apache-2.0
servers: [{url: /}]
tags: [{name: Registration}, {name: Discovery}, {name: Pairing}, {name: Operation}]

x-anchors:
  - &freshness
    Kvregistry-Stale: {$ref: "#/components/headers/Kvregistry-Stale"}
    Kvregistry-Settled: {$ref: "#/components/headers/Kvregistry-Settled"}
  - &accessErrors
    "400": {$ref: "#/components/responses/Invalid"}
    "401": {$ref: "#/components/responses/Unauthenticated"}
    "403": {$ref: "#/components/responses/Forbidden"}
  - &writeErrors
    <<: *accessErrors
    "429": {$ref: "#/components/responses/RateLimited"}
    "503": {$ref: "#/components/responses/Unavailable"}
    "507": {$ref: "#/components/responses/StoreFull"}
  - &readErrors
    <<: *accessErrors
    "413": {$ref: "#/components/responses/TooLarge"}
    "429": {$ref: "#/components/responses/RateLimited"}
    "503": {$ref: "#/components/responses/Unavailable"}

paths:
  "/v1/namespaces/{namespace}/engines/{name}":
    parameters: [{$ref: "#/components/parameters/namespace"}, {$ref: "#/components/parameters/name"}]
    put:
      operationId: register
      tags: [Registration]
      summary: Declare everything that one lease holds
      description: It replaces what the lease held, and is idempotent. A new boot supersedes the current one at once.
      security: [{token: [worker]}, {}]
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Registration"}
            example:
              boot_id: "7b0c6a1e-52f4-4c0b-9d53-0f6f3d6f2a11"
              lease: c1d2a7f0-3e55-4a8e-8a0b-5b1f0c9e7d42
              role: prefill
              connector: nixl
              endpoint: "http://192.0.2.10:8100"
              model: {name: qwen3-8b, revision: b968826, layers: 36, kv_heads: 8}
              labels: {zone: a}
              workers:
                - {host: "192.0.2.10", ports: {side_channel: 5600}, engine_id: prefill-0-7b0c6a1e, kv_base_addrs: ["0x7f3a00000000"]}
      responses:
        <<: *readErrors
        "200":
          description: The engine, and the lease's TTL.
          content: {application/json: {schema: {$ref: "#/components/schemas/Registered"}}}
        "409": {$ref: "#/components/responses/Conflict"}
        "410": {$ref: "#/components/responses/Down"}
        "507": {$ref: "#/components/responses/StoreFull"}
    get:
      operationId: get
      tags: [Discovery]
      summary: Get an engine's summary, also when it is down
      security: [{token: [router]}, {}]
      parameters: [{$ref: "#/components/parameters/consistency"}]
      responses:
        <<: *readErrors
        "200":
          description: The current boot.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/Summary"}}}
        "404": {$ref: "#/components/responses/NotFound"}
    delete:
      operationId: evict
      tags: [Operation]
      summary: End a boot for good
      security: [{token: [admin]}, {}]
      parameters:
        - {$ref: "#/components/parameters/boot_id"}
        - {name: reason, in: query, description: For the events., schema: {type: string, maxLength: 512}}
      responses:
        <<: *writeErrors
        "204": {description: The boot is over.}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}
  "/v1/namespaces/{namespace}/leases/{lease}/renew":
    parameters: [{$ref: "#/components/parameters/namespace"}, {$ref: "#/components/parameters/lease"}]
    post:
      operationId: renew
      tags: [Registration]
      summary: Renew a lease
      description: Call it at least every min(TTL/3, 3 s).
      security: [{token: [worker]}, {}]
      responses:
        <<: *accessErrors
        "200": {description: The lease lives., content: {application/json: {schema: {$ref: "#/components/schemas/Renewed"}}}}
        "404": {$ref: "#/components/responses/NotFound"}
        "503": {$ref: "#/components/responses/Unavailable"}
  "/v1/namespaces/{namespace}/leases/{lease}":
    parameters: [{$ref: "#/components/parameters/namespace"}, {$ref: "#/components/parameters/lease"}]
    delete:
      operationId: release
      tags: [Registration]
      summary: Release a lease's workers
      security: [{token: [worker]}, {}]
      parameters:
        - name: scope
          in: query
          description: "`boot` ends the whole boot, whatever the reason."
          schema: {type: string, enum: [lease, boot], default: lease}
        - name: exit_code
          in: query
          description: For the history of a boot that this ends.
          schema: {$ref: "#/components/schemas/ExitCode"}
        - {name: signal, in: query, description: For the history of a boot that this ends., schema: {$ref: "#/components/schemas/Signal"}}
        - name: reason
          in: query
          description: "`crashed` ends the boot. `stopped` ends it when no lease is left."
          schema: {type: string, enum: [stopped, crashed], default: stopped}
      responses: {<<: *writeErrors, "204": {description: "The lease is gone, or had lapsed."}}
  "/v1/namespaces/{namespace}/engines":
    parameters: [{$ref: "#/components/parameters/namespace"}]
    get:
      operationId: list
      tags: [Discovery]
      summary: List engines
      security: [{token: [router]}, {}]
      parameters:
        - {$ref: "#/components/parameters/role"}
        - {$ref: "#/components/parameters/model"}
        - {$ref: "#/components/parameters/revision"}
        - {$ref: "#/components/parameters/label"}
        - {$ref: "#/components/parameters/state"}
        - {$ref: "#/components/parameters/engine_id"}
        - {$ref: "#/components/parameters/with_boot_id"}
        - {$ref: "#/components/parameters/host"}
        - {$ref: "#/components/parameters/address"}
        - {$ref: "#/components/parameters/pairs_with"}
        - {$ref: "#/components/parameters/consistency"}
      responses:
        <<: *readErrors
        "200":
          description: The engines that match every filter.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/List"}}}
        "404": {$ref: "#/components/responses/NotFound"}
  "/v1/namespaces/{namespace}/engines/{name}/ranks":
    parameters: [{$ref: "#/components/parameters/namespace"}, {$ref: "#/components/parameters/name"}]
    get:
      operationId: ranks
      tags: [Discovery]
      summary: List the ranks that are present, in any state
      security: [{token: [router]}, {}]
      parameters: [{$ref: "#/components/parameters/consistency"}]
      responses:
        <<: *readErrors
        "200":
          description: Ranks with their ports and lease time, and no memory addresses.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/Ranks"}}}
        "404": {$ref: "#/components/responses/NotFound"}
  "/v1/namespaces/{namespace}/engines/{name}/history":
    parameters: [{$ref: "#/components/parameters/namespace"}, {$ref: "#/components/parameters/name"}]
    get:
      operationId: history
      tags: [Discovery]
      summary: List an engine's boots
      security: [{token: [router]}, {}]
      parameters: [{$ref: "#/components/parameters/consistency"}]
      responses:
        <<: *readErrors
        "200":
          description: The boots that are remembered.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/History"}}}
        "404": {$ref: "#/components/responses/NotFound"}
  "/v1/namespaces/{namespace}/watch":
    parameters: [{$ref: "#/components/parameters/namespace"}]
    get:
      operationId: watch
      tags: [Discovery]
      summary: Follow a namespace
      description: >-
        Every connection starts with a snapshot, so there is no cursor. Reconnect to any replica when the stream ends or goes
        silent.
      security: [{token: [router]}, {}]
      parameters:
        - {$ref: "#/components/parameters/role"}
        - {$ref: "#/components/parameters/model"}
        - {$ref: "#/components/parameters/revision"}
        - {$ref: "#/components/parameters/label"}
        - {$ref: "#/components/parameters/consistency"}
        - {$ref: "#/components/parameters/lean"}
      responses:
        <<: *accessErrors
        "200":
          description: An endless stream. The schema is that of one event.
          headers: *freshness
          content: {text/event-stream: {schema: {$ref: "#/components/schemas/Event"}}}
        "429": {$ref: "#/components/responses/RateLimited"}
        "503": {$ref: "#/components/responses/Unavailable"}
    post:
      operationId: follow
      tags: [Discovery]
      summary: Follow chosen engines
      description: It is a watch of the named engines. The filters apply only to `others`.
      security: [{token: [router]}, {}]
      parameters:
        - {$ref: "#/components/parameters/role"}
        - {$ref: "#/components/parameters/model"}
        - {$ref: "#/components/parameters/revision"}
        - {$ref: "#/components/parameters/label"}
        - {$ref: "#/components/parameters/consistency"}
        - {$ref: "#/components/parameters/lean"}
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Choice"}}}}
      responses:
        <<: *readErrors
        "200":
          description: An endless stream. The schema is that of one event.
          headers: *freshness
          content: {text/event-stream: {schema: {$ref: "#/components/schemas/Event"}}}
  "/v1/namespaces/{namespace}/subscriptions/{id}":
    parameters:
      - {$ref: "#/components/parameters/namespace"}
      - {name: id, in: path, required: true, description: The `id` of an open watch., schema: {$ref: "#/components/schemas/UUID"}}
    post:
      operationId: subscribe
      tags: [Discovery]
      summary: Add engines to an open watch
      description: >-
        Send it to the watch's own replica. After a 404 the watch is elsewhere or full, so open a new one with all the names.
      security: [{token: [router]}, {}]
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Names"}}}}
      responses:
        <<: *readErrors
        "200":
          description: The added engines that the registry knows. The watch gets an event for each.
          content: {application/json: {schema: {$ref: "#/components/schemas/Names"}}}
        "404": {$ref: "#/components/responses/NotFound"}
  "/v1/namespaces/{namespace}/targets":
    parameters: [{$ref: "#/components/parameters/namespace"}]
    get:
      operationId: targets
      tags: [Discovery]
      summary: List endpoints for Prometheus's HTTP service discovery
      description: It answers 503 while unsettled, so that Prometheus keeps its last list.
      security: [{token: [router]}, {}]
      parameters:
        - {$ref: "#/components/parameters/role"}
        - {$ref: "#/components/parameters/model"}
        - {$ref: "#/components/parameters/revision"}
        - {$ref: "#/components/parameters/label"}
        - {$ref: "#/components/parameters/state"}
        - {$ref: "#/components/parameters/engine_id"}
        - {$ref: "#/components/parameters/with_boot_id"}
        - {$ref: "#/components/parameters/host"}
        - {$ref: "#/components/parameters/address"}
        - {$ref: "#/components/parameters/pairs_with"}
        - {$ref: "#/components/parameters/consistency"}
      responses:
        <<: *readErrors
        "200":
          description: Each endpoint once.
          content: {application/json: {schema: {type: array, items: {$ref: "#/components/schemas/TargetGroup"}}}}
        "404": {$ref: "#/components/responses/NotFound"}
  "/v1/namespaces/{namespace}/engines/{name}/workers":
    parameters: [{$ref: "#/components/parameters/namespace"}, {$ref: "#/components/parameters/name"}]
    get:
      operationId: lookup
      tags: [Pairing]
      summary: Look up an engine's workers
      description: The reply comes only when every rank is present. Each axis is an optional filter.
      security: [{token: [worker]}, {}]
      parameters:
        - {name: dp, in: query, schema: {type: integer, minimum: 0, maximum: 2147483647}}
        - {name: pp, in: query, schema: {type: integer, minimum: 0, maximum: 2147483647}}
        - {name: tp, in: query, schema: {type: integer, minimum: 0, maximum: 2147483647}}
        - {name: pcp, in: query, schema: {type: integer, minimum: 0, maximum: 2147483647}}
        - {$ref: "#/components/parameters/boot_id"}
        - {$ref: "#/components/parameters/version"}
        - {$ref: "#/components/parameters/wait"}
        - {$ref: "#/components/parameters/lean"}
        - {$ref: "#/components/parameters/Kvregistry-Watch"}
        - {$ref: "#/components/parameters/consistency"}
        - {$ref: "#/components/parameters/If-None-Match"}
      responses:
        <<: *readErrors
        "200":
          description: The workers, with their addresses and payloads.
          headers:
            <<: *freshness
            ETag: {$ref: "#/components/headers/ETag"}
            Kvregistry-Watched: {$ref: "#/components/headers/Kvregistry-Watched"}
          content: {application/json: {schema: {$ref: "#/components/schemas/Lookup"}}}
        "304":
          description: The reply would have the given ETag.
          headers:
            <<: *freshness
            ETag: {$ref: "#/components/headers/ETag"}
            Kvregistry-Watched: {$ref: "#/components/headers/Kvregistry-Watched"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}
        "410": {$ref: "#/components/responses/Down"}
  "/v1/namespaces/{namespace}/plan":
    parameters: [{$ref: "#/components/parameters/namespace"}]
    get:
      operationId: plan
      tags: [Pairing]
      summary: Say whether two engines can pair, and how
      description: It needs only the two specs, so the engines may be in any state.
      security: [{token: [router]}, {}]
      parameters:
        - {name: producer, in: query, required: true, schema: {$ref: "#/components/schemas/Name"}, example: prefill-0}
        - {name: consumer, in: query, required: true, schema: {$ref: "#/components/schemas/Name"}, example: decode-0}
        - {$ref: "#/components/parameters/consistency"}
      responses:
        <<: *readErrors
        "200":
          description: The links, or every reason why there are none.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/Plan"}}}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}
  "/v1/namespaces/{namespace}/lookups":
    parameters: [{$ref: "#/components/parameters/namespace"}]
    post:
      operationId: lookups
      tags: [Handshake]
      summary: Look up the workers of many engines
      description: Each gets its own result or refusal, and none waits. A reply has at most 16 MiB of worker data.
      security: [{token: [worker]}, {}]
      parameters: [{$ref: "#/components/parameters/consistency"}, {$ref: "#/components/parameters/lean"}]
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/LookupRequests"}}}}
      responses:
        <<: *readErrors
        "200":
          description: The results, in the order of the requests.
          content: {application/json: {schema: {$ref: "#/components/schemas/LookupResults"}}}
  "/v1/namespaces/{namespace}/handshake":
    parameters: [{$ref: "#/components/parameters/namespace"}]
    get:
      operationId: handshake
      tags: [Pairing]
      summary: Get one worker's share of a plan, with its peers' data
      description: The asker's name is required, and the peer's name or `peer_engine_id`. Pins and waits apply to the peer.
      security: [{token: [worker]}, {}]
      parameters:
        - {name: producer, in: query, schema: {$ref: "#/components/schemas/Name"}, example: prefill-0}
        - {name: consumer, in: query, schema: {$ref: "#/components/schemas/Name"}, example: decode-0}
        - {name: for, in: query, description: The side that asks., schema: {type: string, enum: [consumer, producer], default: consumer}}
        - {name: peer_engine_id, in: query, description: Stands for the peer's name and DP rank., schema: {type: string}}
        - name: producer_dp
          in: query
          description: A consumer's choice. Required when the producer has several DP ranks.
          schema: {type: integer, minimum: 0, maximum: 2147483647}
        - name: consumer_dp
          in: query
          description: A producer's choice. Required when the consumer has several DP ranks.
          schema: {type: integer, minimum: 0, maximum: 2147483647}
        - {name: pp, in: query, description: The asker's rank., schema: {type: integer, minimum: 0, maximum: 2147483647, default: 0}}
        - {name: tp, in: query, description: The asker's rank., schema: {type: integer, minimum: 0, maximum: 2147483647, default: 0}}
        - {name: pcp, in: query, description: The asker's rank., schema: {type: integer, minimum: 0, maximum: 2147483647, default: 0}}
        - {$ref: "#/components/parameters/boot_id"}
        - {$ref: "#/components/parameters/version"}
        - {$ref: "#/components/parameters/wait"}
        - {$ref: "#/components/parameters/lean"}
        - {$ref: "#/components/parameters/Kvregistry-Watch"}
        - {$ref: "#/components/parameters/consistency"}
        - {$ref: "#/components/parameters/If-None-Match"}
      responses:
        <<: *readErrors
        "200":
          description: The peer, and those of its workers that the asker talks to.
          headers:
            <<: *freshness
            ETag: {$ref: "#/components/headers/ETag"}
            Kvregistry-Watched: {$ref: "#/components/headers/Kvregistry-Watched"}
          content: {application/json: {schema: {$ref: "#/components/schemas/Handshake"}}}
        "304":
          description: The reply would have the given ETag.
          headers:
            <<: *freshness
            ETag: {$ref: "#/components/headers/ETag"}
            Kvregistry-Watched: {$ref: "#/components/headers/Kvregistry-Watched"}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}
        "410": {$ref: "#/components/responses/Down"}
        "422": {$ref: "#/components/responses/Incompatible"}
  "/v1/namespaces/{namespace}/transfers":
    parameters: [{$ref: "#/components/parameters/namespace"}]
    post:
      operationId: transfer
      tags: [Pairing]
      summary: Compute the two legs of one request
      description: Nothing is stored. The client libraries compute the same without a call.
      security: [{token: [router]}, {}]
      parameters: [{$ref: "#/components/parameters/consistency"}]
      requestBody:
        required: true
        content:
          application/json: {schema: {$ref: "#/components/schemas/TransferRequest"}, example: {producer: prefill-0, consumer: decode-0}}
      responses:
        <<: *readErrors
        "200":
          description: What a router must do to each leg.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/Transfer"}}}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}
        "410": {$ref: "#/components/responses/Down"}
        "422": {$ref: "#/components/responses/Incompatible"}
  "/v1/namespaces/{namespace}/pools":
    parameters: [{$ref: "#/components/parameters/namespace"}]
    get:
      operationId: pools
      tags: [Discovery]
      summary: Divide the ready engines into pools
      description: In a pool, no prefill engine is known to fail with any decode engine. The filters apply before the engines are divided.
      security: [{token: [router]}, {}]
      parameters:
        - name: without
          in: query
          description: Answer as if this engine had left, and add `gaps`.
          schema: {$ref: "#/components/schemas/Name"}
        - {$ref: "#/components/parameters/role"}
        - {$ref: "#/components/parameters/model"}
        - {$ref: "#/components/parameters/revision"}
        - {$ref: "#/components/parameters/label"}
        - {$ref: "#/components/parameters/consistency"}
      responses:
        <<: *readErrors
        "200":
          description: Each ready engine is in one pool, or is unpaired.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/Pools"}}}
  "/v1/namespaces/{namespace}/cordons":
    parameters: [{$ref: "#/components/parameters/namespace"}]
    get:
      operationId: cordons
      tags: [Operation]
      summary: List the cordoned hosts
      security: [{token: [router]}, {}]
      parameters: [{$ref: "#/components/parameters/consistency"}]
      responses:
        <<: *readErrors
        "200":
          description: The cordons, by host.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/Cordons"}}}
  "/v1/namespaces/{namespace}/cordons/{host}":
    parameters:
      - {$ref: "#/components/parameters/namespace"}
      - {name: host, in: path, required: true, schema: {$ref: "#/components/schemas/Host"}, example: "192.0.2.10"}
    put:
      operationId: cordon
      tags: [Operation]
      summary: Take every engine on a host out of routing, now and later
      description: Repeating it changes only the reason.
      security: [{token: [admin]}, {}]
      requestBody:
        required: false
        content: {application/json: {schema: {$ref: "#/components/schemas/CordonRequest"}, example: {reason: new driver}}}
      responses:
        <<: *readErrors
        "200": {description: The cordon., content: {application/json: {schema: {$ref: "#/components/schemas/Cordon"}}}}
        "507": {$ref: "#/components/responses/StoreFull"}
    delete:
      operationId: uncordon
      tags: [Operation]
      summary: Lift a host's cordon
      security: [{token: [admin]}, {}]
      responses: {<<: *writeErrors, "204": {description: The host has no cordon now.}}
  "/v1/namespaces/{namespace}/feeds":
    parameters: [{$ref: "#/components/parameters/namespace"}]
    get:
      operationId: feeds
      tags: [Operation]
      summary: List the feeds, with what each router holds
      security: [{token: [router]}, {}]
      parameters: [{$ref: "#/components/parameters/consistency"}]
      responses:
        <<: *readErrors
        "200":
          description: The feeds, by the name of their router.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/Feeds"}}}
  "/v1/namespaces/{namespace}/feeds/{feed}":
    parameters:
      - {$ref: "#/components/parameters/namespace"}
      - {name: feed, in: path, required: true, schema: {$ref: "#/components/schemas/FeedID"}, example: 1f0c9e7d42c1d2a7}
    delete:
      operationId: forgetFeed
      tags: [Operation]
      summary: Forget a lost feed, which ends its finding
      description: A feed that lives reports again.
      security: [{token: [admin]}, {}]
      responses: {<<: *writeErrors, "204": {description: The feed is forgotten.}, "404": {$ref: "#/components/responses/NotFound"}}
  "/v1/namespaces/{namespace}/feed-leases/{lease}":
    parameters: [{$ref: "#/components/parameters/namespace"}, {$ref: "#/components/parameters/lease"}]
    put:
      operationId: reportFeed
      tags: [Operation]
      summary: Store a feed's report under its lease
      description: >-
        The lease is the feed's own secret. The call renews it, and writes nothing if the report is the same as the last.
        A report has at most 256 KiB, and the lengths of its texts are in bytes.
      security: [{token: [router]}, {}]
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/FeedReport"}
            example:
              kind: sglang-router
              router: "http://192.0.2.1:30000"
              models: [{model: qwen3-8b, prefill: 1, decode: 1, both: 0, engines: [decode-0, prefill-0]}]
              engines: [{name: prefill-1, status: failed, against: decode-0, leg: decode, reason: no answer in 10s}]
      responses:
        <<: *readErrors
        "200": {description: The feed., content: {application/json: {schema: {$ref: "#/components/schemas/Feed"}}}}
        "507": {$ref: "#/components/responses/StoreFull"}
    delete:
      operationId: releaseFeed
      tags: [Operation]
      summary: Remove the report of a feed that stops on purpose
      security: [{token: [router]}, {}]
      responses: {<<: *writeErrors, "204": {description: The lease has no report now.}}
  "/v1/namespaces/{namespace}/feed-leases/{lease}/renew":
    parameters: [{$ref: "#/components/parameters/namespace"}, {$ref: "#/components/parameters/lease"}]
    post:
      operationId: renewFeed
      tags: [Operation]
      summary: Renew a feed's lease
      description: Call it at least every min(TTL/3, 3 s), and report again after a 404.
      security: [{token: [router]}, {}]
      responses:
        <<: *accessErrors
        "204": {description: The lease lives.}
        "404": {$ref: "#/components/responses/NotFound"}
        "503": {$ref: "#/components/responses/Unavailable"}
  "/v1/namespaces/{namespace}/engines/{name}/drain":
    parameters: [{$ref: "#/components/parameters/namespace"}, {$ref: "#/components/parameters/name"}]
    put:
      operationId: drain
      tags: [Operation]
      summary: Take an engine out of routing
      description: Lookups still work. A worker token drains only a boot that it registered, by `boot_id` and not sticky.
      security: [{token: [worker]}, {}]
      requestBody:
        required: false
        content:
          application/json:
            schema: {$ref: "#/components/schemas/DrainRequest"}
            example: {boot_id: "7b0c6a1e-52f4-4c0b-9d53-0f6f3d6f2a11", reason: kernel upgrade}
      responses:
        <<: *readErrors
        "200": {description: The engine., content: {application/json: {schema: {$ref: "#/components/schemas/Summary"}}}}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}
        "410": {$ref: "#/components/responses/Down"}
        "507": {$ref: "#/components/responses/StoreFull"}
    delete:
      operationId: undrain
      tags: [Operation]
      summary: Lift a drain
      description: Only an admin token lifts an admin's drain.
      security: [{token: [worker]}, {}]
      requestBody:
        required: false
        content:
          application/json:
            schema: {$ref: "#/components/schemas/DrainRequest"}
            example: {boot_id: "7b0c6a1e-52f4-4c0b-9d53-0f6f3d6f2a11"}
      responses:
        <<: *readErrors
        "200": {description: The engine., content: {application/json: {schema: {$ref: "#/components/schemas/Summary"}}}}
        "404": {$ref: "#/components/responses/NotFound"}
        "409": {$ref: "#/components/responses/Conflict"}
        "410": {$ref: "#/components/responses/Down"}
        "507": {$ref: "#/components/responses/StoreFull"}
  "/v1/namespaces/{namespace}/findings":
    parameters: [{$ref: "#/components/parameters/namespace"}]
    get:
      operationId: findings
      tags: [Operation]
      summary: Say what is wrong now
      security: [{token: [router]}, {}]
      parameters: [{$ref: "#/components/parameters/consistency"}]
      responses:
        <<: *readErrors
        "200":
          description: The namespace's findings, and those of this replica.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/Findings"}}}
  "/v1/namespaces/{namespace}/events":
    parameters: [{$ref: "#/components/parameters/namespace"}]
    get:
      operationId: events
      tags: [Operation]
      summary: Say what happened
      security: [{token: [router]}, {}]
      parameters:
        - {name: since, in: query, description: Inclusive., schema: {type: string, format: date-time}}
        - {name: until, in: query, description: Exclusive., schema: {type: string, format: date-time}}
        - {name: engine, in: query, description: "With the cordons of its hosts, and what feeds did with it.", schema: {$ref: "#/components/schemas/Name"}}
        - {name: host, in: query, description: "An engine's, or a cordon's.", schema: {$ref: "#/components/schemas/Host"}}
        - name: kind
          in: query
          description: Repeated, or with commas.
          schema: {type: array, items: {$ref: "#/components/schemas/FleetEventKind"}}
        - {name: order, in: query, schema: {type: string, enum: [oldest, newest], default: oldest}}
        - {name: cursor, in: query, description: That of the page before., schema: {type: string, pattern: "^[0-9]+-[0-9]+$"}}
        - name: limit
          in: query
          description: A page may have two more, as the events of one write stay together.
          schema: {type: integer, minimum: 1, maximum: 1000, default: 1000}
        - {$ref: "#/components/parameters/consistency"}
      responses:
        <<: *readErrors
        "200":
          description: One page.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/FleetEvents"}}}
  /v1/resolve:
    get:
      operationId: resolve
      tags: [Operation]
      summary: Find the engines that a piece of a log line stands for
      security: [{token: [router]}, {}]
      parameters:
        - name: q
          in: query
          description: A name, an engine id, a boot id, a host, a host:port or a URL.
          schema: {type: string, minLength: 1}
          required: true
          example: prefill-0
        - {name: namespace, in: query, description: "By default, all that the token covers.", schema: {$ref: "#/components/schemas/Name"}}
        - {$ref: "#/components/parameters/consistency"}
      responses:
        <<: *readErrors
        "200":
          description: Each namespace's best matches.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/Matches"}}}
  /v1/metrics:
    get:
      operationId: findingMetrics
      tags: [Operation]
      summary: Findings by namespace and model, as Prometheus metrics
      security: [{token: [router]}, {}]
      parameters:
        - {name: namespace, in: query, description: "By default, all that the token covers.", schema: {$ref: "#/components/schemas/Name"}}
      responses:
        <<: *readErrors
        "200": {description: The gauge kvregistry_namespace_findings., content: {text/plain: {schema: {type: string}}}}
  /v1/export:
    get:
      operationId: export
      tags: [Operation]
      summary: Save drains, cordons, evictions and history
      security: [{token: [admin]}, {}]
      parameters:
        - {$ref: "#/components/parameters/consistency"}
        - {name: namespace, in: query, description: "By default, all that the token covers.", schema: {$ref: "#/components/schemas/Name"}}
      responses:
        <<: *readErrors
        "200":
          description: The export, as of one moment.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/Export"}}}
  /v1/import:
    post:
      operationId: import
      tags: [Operation]
      summary: Add what an export has and the registry lacks
      description: >-
        Nothing is written unless every entry passes. It ends no live boot, brings none back, and is safe to repeat. Send a large
        export in parts.
      security: [{token: [admin]}, {}]
      parameters:
        - {name: dry_run, in: query, description: "Check and count, and write nothing.", schema: {type: boolean, default: false}}
      requestBody: {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Export"}}}}
      responses:
        <<: *readErrors
        "200": {description: What changed., content: {application/json: {schema: {$ref: "#/components/schemas/Imported"}}}}
        "507": {$ref: "#/components/responses/StoreFull"}
  /v1/namespaces:
    get:
      operationId: namespaces
      tags: [Discovery]
      summary: List the namespaces that hold engines
      security: [{token: [router]}, {}]
      parameters:
        - {$ref: "#/components/parameters/consistency"}
        - {name: findings, in: query, description: Count each namespace's findings., schema: {type: boolean}}
      responses:
        <<: *readErrors
        "200":
          description: Those that the token may read.
          headers: *freshness
          content: {application/json: {schema: {$ref: "#/components/schemas/Namespaces"}}}
  /v1/status:
    get:
      operationId: status
      tags: [Operation]
      summary: Describe this replica and its etcd
      security: [{token: [router]}, {}]
      parameters: [{$ref: "#/components/parameters/consistency"}]
      responses:
        <<: *accessErrors
        "200": {description: It answers without etcd too., content: {application/json: {schema: {$ref: "#/components/schemas/Status"}}}}
  /healthz:
    get:
      operationId: health
      tags: [Operation]
      summary: Liveness
      security: []
      responses: {"200": {description: The process serves., content: {text/plain: {schema: {type: string}}}}}
  /readyz:
    get:
      operationId: readiness
      tags: [Operation]
      summary: Readiness
      description: A replica that has loaded stays ready through an outage of etcd, and answers from memory.
      security: []
      responses:
        "200": {description: The replica has read etcd., content: {text/plain: {schema: {type: string}}}}
        "503": {$ref: "#/components/responses/Unavailable"}
  /metrics:
    get:
      operationId: metrics
      tags: [Operation]
      summary: Prometheus metrics
      security: []
      responses:
        "200": {description: "Totals, which name no namespace or engine.", content: {text/plain: {schema: {type: string}}}}
        "403": {$ref: "#/components/responses/Forbidden"}
  /openapi.json:
    get:
      operationId: openapi
      tags: [Operation]
      summary: This document
      security: []
      responses: {"200": {description: OpenAPI 3.1., content: {application/json: {schema: {type: object}}}}}

components:
  securitySchemes:
    token:
      type: http
      scheme: bearer
      description: >-
        From `kvregistry token`, and needed when the server has `--tokens`. Each operation names its least role: router, worker or
        admin.
  parameters:
    namespace:
      name: namespace
      in: path
      required: true
      description: It needs no creating.
      schema: {$ref: "#/components/schemas/Name"}
      example: default
    name: {name: name, in: path, required: true, schema: {$ref: "#/components/schemas/Name"}, example: prefill-0}
    lease:
      name: lease
      in: path
      required: true
      schema: {$ref: "#/components/schemas/UUID"}
      example: c1d2a7f0-3e55-4a8e-8a0b-5b1f0c9e7d42
    consistency:
      name: consistency
      in: query
      description: "`fresh` reflects every acknowledged write. `cached` does not ask etcd."
      schema: {type: string, enum: [fresh, cached], default: fresh}
    role:
      name: role
      in: query
      description: "`prefill` and `decode` also select the role `both`."
      schema: {$ref: "#/components/schemas/Role"}
    model: {name: model, in: query, schema: {type: string}}
    revision: {name: revision, in: query, description: "Only this `model.revision`.", schema: {type: string}}
    label:
      name: label
      in: query
      description: KEY=VALUE. All must match.
      schema: {type: array, items: {type: string, pattern: "^[^=]+="}}
    state:
      name: state
      in: query
      description: Repeated, or with commas. The default is every state but `down`.
      schema: {type: array, items: {type: string, enum: [down, incomplete, draining, unready, ready, all]}}
    with_boot_id:
      name: boot_id
      in: query
      description: The engines whose current boot has that id.
      schema: {$ref: "#/components/schemas/UUID"}
    engine_id: {name: engine_id, in: query, schema: {type: string}}
    host: {name: host, in: query, description: "The host of a worker, the endpoint or the bootstrap server.", schema: {type: string}}
    address:
      name: address
      in: query
      description: HOST:PORT of a worker, the endpoint or the bootstrap server.
      schema: {type: string, pattern: "^.+:[0-9]{1,5}$"}
    pairs_with:
      name: pairs_with
      in: query
      description: Selects the ready engines that can pair with this one.
      schema: {$ref: "#/components/schemas/Name"}
    boot_id:
      name: boot_id
      in: query
      description: Refuse with `superseded` unless this is the current boot.
      schema: {$ref: "#/components/schemas/UUID"}
    version:
      name: version
      in: query
      description: Refuse with `version_changed` unless this is the current version.
      schema: {type: string}
    lean:
      name: lean
      in: query
      description: Leave a summary's `missing`, `replicas` and `hosts` empty.
      schema: {type: boolean, default: false}
    Kvregistry-Watch:
      name: Kvregistry-Watch
      in: header
      deprecated: true
      description: The `id` of an open watch, which is to follow the engines of this request. Use `subscribe` instead.
      schema: {type: string}
    wait:
      name: wait
      in: query
      description: Block for up to 60s while the engine is unknown, down or incomplete, then give the pending error.
      schema: {type: string, pattern: "^[0-9.]+(ms|s|m)?$"}
    If-None-Match: {name: If-None-Match, in: header, description: An earlier reply's ETag., schema: {type: string}}
  headers:
    Kvregistry-Stale:
      description: The replica has not reached etcd for this many seconds, and answers from memory.
      schema: {type: integer, minimum: 1}
    Kvregistry-Settled:
      description: Sent while live engines may look absent, incomplete or expired.
      schema: {type: string, enum: ["false"]}
    Kvregistry-Watched:
      description: The named watch is on this replica, and now follows the engines of this request.
      schema: {type: string, enum: ["true"]}
    ETag: {required: true, description: Of the whole reply., schema: {type: string}}
    Retry-After: {required: true, schema: {type: integer, minimum: 1}}
    WWW-Authenticate: {required: true, schema: {type: string}}
  responses:
    Invalid:
      description: A field or parameter is wrong or unknown.
      headers: *freshness
      content:
        "application/problem+json":
          schema: {$ref: "#/components/schemas/Problem", properties: {status: {const: 400}, code: {enum: [invalid]}}}
    Unauthenticated:
      description: The token is missing or unknown.
      headers: {WWW-Authenticate: {$ref: "#/components/headers/WWW-Authenticate"}}
      content:
        "application/problem+json":
          schema: {$ref: "#/components/schemas/Problem", properties: {status: {const: 401}, code: {enum: [unauthenticated]}}}
    Forbidden:
      description: "The token lacks the role or the namespace. Without tokens: the request has a foreign Origin or an unknown Host."
      content:
        "application/problem+json":
          schema: {$ref: "#/components/schemas/Problem", properties: {status: {const: 403}, code: {enum: [forbidden]}}}
    NotFound:
      description: "The engine is unknown. `lease_not_found` means: register again."
      headers: *freshness
      content:
        "application/problem+json":
          schema: {$ref: "#/components/schemas/Problem", properties: {status: {const: 404}, code: {enum: [not_found, lease_not_found]}}}
    Conflict:
      description: The request does not fit the current boot. `rank_conflict` is worth retrying.
      headers: *freshness
      content:
        "application/problem+json":
          schema:
            $ref: "#/components/schemas/Problem"
            properties:
              status: {const: 409}
              code: {enum: [superseded, version_changed, incomplete, rank_conflict, spec_conflict, not_routable]}
    Down:
      description: The boot is down.
      headers: *freshness
      content:
        "application/problem+json":
          schema: {$ref: "#/components/schemas/Problem", properties: {status: {const: 410}, code: {enum: [down]}}}
    TooLarge:
      description: The request or its reply is over a size limit.
      headers: *freshness
      content:
        "application/problem+json":
          schema: {$ref: "#/components/schemas/Problem", properties: {status: {const: 413}, code: {enum: [too_large]}}}
    Incompatible:
      description: The engines cannot pair.
      headers: *freshness
      content:
        "application/problem+json":
          schema: {$ref: "#/components/schemas/Problem", properties: {status: {const: 422}, code: {enum: [incompatible]}}}
    RateLimited:
      description: A limit of the namespace or the replica is reached.
      headers: {<<: *freshness, Retry-After: {$ref: "#/components/headers/Retry-After"}}
      content:
        "application/problem+json":
          schema: {$ref: "#/components/schemas/Problem", properties: {status: {const: 429}, code: {enum: [rate_limited]}}}
    Unavailable:
      description: The replica cannot tell. It says nothing about any engine.
      headers: {<<: *freshness, Retry-After: {$ref: "#/components/headers/Retry-After"}}
      content:
        "application/problem+json":
          schema: {$ref: "#/components/schemas/Problem", properties: {status: {const: 503}, code: {enum: [unavailable]}}}
    StoreFull:
      description: etcd's quota is full.
      content:
        "application/problem+json":
          schema: {$ref: "#/components/schemas/Problem", properties: {status: {const: 507}, code: {enum: [store_full]}}}
  schemas:
    Name:
      type: string
      pattern: "^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"
      description: The name of an engine, a namespace, a port or a feature.
    UUID: {type: string, format: uuid}
    Host:
      type: string
      minLength: 1
      maxLength: 253
      examples: ["192.0.2.10"]
      description: An IP address or a DNS name. A wildcard is refused, and so is a loopback host from another machine.
    Port: {type: integer, minimum: 1, maximum: 65535, description: A TCP port.}
    Ports:
      type: object
      additionalProperties: {$ref: "#/components/schemas/Port"}
      propertyNames: {$ref: "#/components/schemas/Name"}
      minProperties: 1
      maxProperties: 16
      description: Ports by name, stored as given.
    ExitCode: {type: integer, minimum: 0, maximum: 255, description: "As a shell gives it: 128 + n after signal n."}
    Signal: {type: string, pattern: "^SIG[A-Z0-9+-]{1,16}$", description: "The signal that ended the engine's process, such as SIGKILL."}
    Settled: {type: boolean, description: "False while live engines may look absent, incomplete or expired."}
    EndReason:
      type: string
      enum: [expired, stopped, crashed, evicted, superseded]
      description: After `expired` the same boot may return. The others are final.
    Labels:
      type: object
      additionalProperties: {type: string, maxLength: 1024}
      propertyNames: {type: string, minLength: 1, maxLength: 317, pattern: "^[^=]+$"}
      maxProperties: 64
      description: Free keys and values, which filters select by.
    Address:
      description: "A uint64: an integer, a decimal string or a hex string. Replies give lower-case hex."
      type: [string, integer]
      pattern: "^(0[xX][0-9A-Fa-f]{1,16}|[0-9]{1,20})$"
      minimum: 0
      maximum: 18446744073709551615
    Layers:
      type: array
      items: {type: integer}
      minItems: 2
      maxItems: 2
      description: A half-open range. It is [0, 0] when neither spec gives a layer count.
    Counts:
      type: object
      additionalProperties: {type: integer}
      propertyNames: {$ref: "#/components/schemas/State"}
      description: Engines by state.
    FeedID: {type: string, pattern: "^[0-7][0-9a-f]{15}$"}
    MismatchCode:
      type: string
      enum:
        [role_mismatch, connector_mismatch, model_mismatch, kv_mismatch, tp_not_divisible, replicated_heads, pp_mismatch,
         dcp_mismatch, consumer_pcp, engine_id_conflict, loopback_address, no_partner, unsupported]
      description: The kind of a failure or a doubt.
    Event:
      description: One server-sent event of a watch.
      oneOf:
        - type: object
          description: All engines, with those that went down in the last 10 minutes. It comes first, and again after a relist.
          required: [event, data]
          properties:
            event: {const: snapshot}
            data: {type: string, contentMediaType: application/json, contentSchema: {$ref: "#/components/schemas/List"}}
        - type: object
          description: A new or changed engine that is not down.
          required: [event, data]
          properties:
            event: {const: engine}
            data: {type: string, contentMediaType: application/json, contentSchema: {$ref: "#/components/schemas/Summary"}}
        - type: object
          description: A boot's last summary. A superseded boot's comes before its successor's `engine` event.
          required: [event, data]
          properties:
            event: {const: down}
            data: {type: string, contentMediaType: application/json, contentSchema: {$ref: "#/components/schemas/Summary"}}
        - type: object
          description: At least every 5 s, and at once when `settled` changes.
          required: [event, data]
          properties:
            event: {const: bookmark}
            data: {type: string, contentMediaType: application/json, contentSchema: {$ref: "#/components/schemas/Bookmark"}}
