// Package engine holds the types of kvregistry's API: engines, boots, workers and
// leases, with their validation and their errors. It does no I/O.
package engine

import "encoding/json"

// Role says which side of a KV transfer an engine can take. It is empty only in a provisional spec.
type Role string

// The roles. A prefill engine produces KV, a decode engine consumes it.
const (
	Prefill Role = "prefill"
	Decode  Role = "decode"
	Both    Role = "both"
)

// Produces reports whether the role can be the producer of a transfer.
func (r Role) Produces() bool { return r == Prefill || r == Both }

// Consumes reports whether the role can be the consumer of a transfer.
func (r Role) Consumes() bool { return r == Decode || r == Both }

// Connector names the protocol by which an engine moves KV.
type Connector string

// The connectors whose rules the registry knows.
const (
	Generic         Connector = "generic"
	NIXL            Connector = "nixl"
	NIXLPush        Connector = "nixl-push"
	Mooncake        Connector = "mooncake"
	MooncakePull    Connector = "mooncake-pull"
	FlagCX          Connector = "flagcx"
	Ascend          Connector = "ascend"
	AscendLayerwise Connector = "ascend-layerwise"
	AscendHybrid    Connector = "ascend-hybrid"
	SGLang          Connector = "sglang"
)

// Connectors lists every connector.
func Connectors() []Connector {
	return []Connector{Generic, NIXL, NIXLPush, Mooncake, MooncakePull, FlagCX, Ascend, AscendLayerwise, AscendHybrid, SGLang}
}

// Spec describes a boot. The first registration that is not provisional fixes it
// for the boot's life, and every such registration must send the same one.
type Spec struct {
	Role      Role      `json:"role"`
	Connector Connector `json:"connector,omitzero"`
	// Endpoint is the URL that routers send requests to.
	Endpoint string            `json:"endpoint,omitzero" jsonschema:"maxLength=1024"`
	Model    Model             `json:"model"`
	KV       KV                `json:"kv,omitzero"`
	Parallel Parallel          `json:"parallel,omitzero"`
	Labels   map[string]string `json:"labels,omitempty" schema:"Labels"`
	// Bootstrap is the engine's one bootstrap server (SGLang, vLLM's Mooncake).
	Bootstrap *HostPort `json:"bootstrap,omitzero"`
	// KVEvents has a source for each DP rank that publishes its cache's events.
	KVEvents []KVEventSource `json:"kv_events,omitempty" jsonschema:"maxItems=1024"`
	// Workerless marks an engine that is routable but publishes no ranks.
	Workerless bool `json:"workerless,omitzero"`
	// Features name options of the engine that the pairing rules read.
	Features []string `json:"features,omitempty" schema:"Name" jsonschema:"maxItems=64"`
	// Extra is a JSON object of at most 16 KiB that the registry stores and returns.
	Extra json.RawMessage `json:"extra,omitempty"`
}

// Model identifies the weights. A zero or absent field is not given.
type Model struct {
	// Name is the served name. It is empty only in a provisional spec.
	Name string `json:"name" jsonschema:"maxLength=1024"`
	// Revision is the checkpoint's revision.
	Revision string `json:"revision,omitzero" jsonschema:"maxLength=256"`
	// Layers is the number of layers.
	Layers int `json:"layers,omitzero" jsonschema:"minimum=0,maximum=1048576"`
	// KVHeads is the number of KV heads.
	KVHeads int `json:"kv_heads,omitzero" jsonschema:"minimum=0,maximum=1048576"`
	// MLA says that the model uses multi-head latent attention.
	MLA *bool `json:"mla,omitzero"`
	// Hybrid says that the model has state-space or linear-attention layers.
	Hybrid *bool `json:"hybrid,omitzero"`
	// Weights is a digest of the checkpoint, as METHOD:DIGEST. Only digests of one method can be compared.
	Weights string `json:"weights,omitzero" jsonschema:"maxLength=256"`
	// ContextLength is the most tokens that the engine takes in one request.
	ContextLength int `json:"context_length,omitzero" jsonschema:"minimum=0,maximum=2147483647"`
}

// KV describes the cache's format. A zero or absent field is not given.
type KV struct {
	// DType is the cache's dtype.
	DType string `json:"dtype,omitzero" jsonschema:"maxLength=64"`
	// BlockSize is the number of tokens in a block.
	BlockSize int `json:"block_size,omitzero" jsonschema:"minimum=0,maximum=1048576"`
	// Layout is the order of the cache's axes, such as HND.
	Layout string `json:"layout,omitzero" jsonschema:"maxLength=64"`
	// Hash is the connector's compatibility hash.
	Hash string `json:"hash,omitzero" jsonschema:"maxLength=256"`
	// Fabric names the transfer network, such as an RDMA or NVLink domain.
	Fabric string `json:"fabric,omitzero" jsonschema:"maxLength=256"`

	// The rest are settings that some connector's handshake compares.

	// DTypeSetting is --kv-cache-dtype as the engine spells it, "auto" included.
	DTypeSetting string `json:"dtype_setting,omitzero" jsonschema:"maxLength=64"`
	// TransferBackend is SGLang's --disaggregation-transfer-backend.
	TransferBackend string `json:"transfer_backend,omitzero" jsonschema:"maxLength=64"`
	// EngineVersion is the version of vLLM or SGLang.
	EngineVersion string `json:"engine_version,omitzero" jsonschema:"maxLength=256"`
	// ModelPath is the repository id or folder that the engine loads, not its served name.
	ModelPath string `json:"model_path,omitzero" jsonschema:"maxLength=1024"`
	// ModelDType is the dtype that the model computes in.
	ModelDType string `json:"model_dtype,omitzero" jsonschema:"maxLength=64"`
	// AttentionBackend is vLLM's attention backend, such as FLASH_ATTN.
	AttentionBackend string `json:"attention_backend,omitzero" jsonschema:"maxLength=256"`
	// Draft is the speculative method that the peer must share, or "none".
	Draft string `json:"draft,omitzero" jsonschema:"maxLength=64"`
	// DraftModel is the repository id or folder of that method's draft model, then "@" and its revision if one was given.
	DraftModel string `json:"draft_model,omitzero" jsonschema:"maxLength=1024"`
	// HybridManager says whether vLLM's hybrid KV cache manager is on.
	HybridManager *bool `json:"hybrid_manager,omitzero"`
	// SlidingWindowDType is vLLM's cache dtype for sliding-window layers if they have their own, or "none".
	SlidingWindowDType string `json:"sliding_window_dtype,omitzero" jsonschema:"maxLength=64"`
	// TransferMode is the transfer_mode of vLLM's MooncakeConnector: "request" or "layerwise".
	TransferMode string `json:"transfer_mode,omitzero" jsonschema:"maxLength=64"`
}

// HostPort is a server's address. An IPv6 host has no brackets.
type HostPort struct {
	Host string `json:"host" schema:"Host"`
	Port int    `json:"port" schema:"Port"`
}

// Publishers is the number of PCP ranks that must register. vLLM's connectors
// publish one replica per distinct DCP shard; in Ascend and SGLang every rank
// listens for itself.
func (s *Spec) Publishers() int {
	p := s.Parallel.WithDefaults()
	switch s.Connector {
	case Ascend, AscendLayerwise, AscendHybrid, SGLang:
		return p.PCP
	default:
		return min(p.PCP, p.DCP)
	}
}

// Needs reports whether the engine is incomplete without the given rank.
func (s *Spec) Needs(r Rank) bool {
	return !s.Workerless && r.PCP < s.Publishers()
}
