package plan

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"

	"github.com/kvregistry/kvregistry/engine"
)

// A release is a major, a minor and a patch number.
type release [3]int

func (r release) String() string { return fmt.Sprintf("%d.%d.%d", r[0], r[1], r[2]) }

func (r release) before(other release) bool { return slices.Compare(r[:], other[:]) < 0 }

// An upstream is a project whose connectors have limits.
type upstream struct {
	Name string `json:"name"`
	// Checked is the newest kv.engine_version on which its limits were checked. testdata/README.md says how to raise it.
	Checked    release            `json:"checked"`
	Connectors []engine.Connector `json:"connectors"`
}

var upstreams = []upstream{
	{"vLLM", release{0, 36, 0}, []engine.Connector{engine.NIXL, engine.NIXLPush, engine.Mooncake, engine.MooncakePull}},
	{"vllm-ascend", release{0, 35, 0}, []engine.Connector{engine.Ascend, engine.AscendLayerwise, engine.AscendHybrid}},
	{"SGLang", release{1, 0, 1}, []engine.Connector{engine.SGLang}},
}

func upstreamOf(connector engine.Connector) *upstream {
	for i := range upstreams {
		if slices.Contains(upstreams[i].Connectors, connector) {
			return &upstreams[i]
		}
	}
	return nil
}

// A change is a difference between releases that the rules follow.
type change struct {
	Name string `json:"name"`
	// Since is the first release that has it.
	Since release `json:"since"`
	// Feature says that an engine also has it by listing Name among its features.
	Feature bool `json:"feature"`
}

var (
	// unequalDCP is NIXL's context parallelism.
	unequalDCP = change{"unequal_dcp", release{0, 29, 0}, true}
	// copiesByHead is Mooncake's plan for replicated heads.
	copiesByHead = change{"replicated_heads", release{0, 30, 0}, true}
	// unequalPP has Mooncake skip the layers that a stage of the consumer lacks.
	unequalPP = change{"unequal_pp", release{0, 30, 0}, true}
	// pushesEqualBlocks ends nixl-push's conversion of block sizes.
	pushesEqualBlocks = change{"pushes_equal_blocks", release{0, 34, 0}, false}
	// pipelinePull has NIXL read from every stage of the producer.
	pipelinePull = change{"pipeline_pull", release{0, 35, 0}, true}
	// checksDraftContext has Mooncake refuse a producer without the draft KV that the consumer reads.
	checksDraftContext = change{"checks_draft_context", release{0, 35, 0}, false}
	// layerViews has NIXL pair each layer's strided views, and no longer cut blocks by the TP ratio.
	layerViews = change{"layer_views", release{0, 36, 0}, false}
	// transferModes adds Mooncake's transfer_mode.
	transferModes = change{"transfer_modes", release{0, 36, 0}, false}
	// slidingWindowDType adds the cache dtype of sliding-window layers to NIXL's hash.
	slidingWindowDType = change{"sliding_window_dtype", release{0, 36, 0}, false}
	// pcpReplicas has DCP alone shard vllm-ascend's cache.
	pcpReplicas = change{"pcp_replicas", release{0, 35, 0}, true}
	// shardsAnyModel has an SGLang consumer apply kv_sharding's rule without asking for MLA.
	shardsAnyModel = change{"kv_sharding_any_model", release{1, 0, 0}, true}

	changes = []change{
		unequalDCP, copiesByHead, unequalPP, pushesEqualBlocks, pipelinePull, checksDraftContext,
		layerViews, transferModes, slidingWindowDType, pcpReplicas, shardsAnyModel,
	}
)

// A version is a parsed kv.engine_version. A release candidate or a post-release counts as its release.
type version struct {
	release
	known bool
	// dev marks a build between releases, which may have any later change.
	dev bool
}

var versionPattern = regexp.MustCompile(`^[vV]?([0-9]{1,9})\.([0-9]{1,9})(?:\.([0-9]{1,9}))?([^+]*dev)?`)

func parseVersion(text string) (v version) {
	parts := versionPattern.FindStringSubmatch(text)
	if parts == nil {
		return v
	}
	for i := range v.release {
		v.release[i], _ = strconv.Atoi(parts[i+1]) // An absent patch number is 0.
	}
	v.known, v.dev = true, parts[4] != ""
	return v
}

// vague reports whether the version leaves open which changes the engine has.
func (v version) vague() bool { return !v.known || v.dev }

// has reports whether one side's release has a change.
func (p *pair) has(side Side, c change) bool {
	s, v := p.producer, p.producerVersion
	if side == Consumer {
		s, v = p.consumer, p.consumerVersion
	}
	return c.Feature && slices.Contains(s.Features, c.Name) || p.upstream != nil && !v.before(c.Since) || p.newest && v.vague()
}

func (p *pair) bothHave(c change) bool { return p.has(Producer, c) && p.has(Consumer, c) }

// limitsChecked reports whether upstream's limits are taken to hold. They do for an engine that gives no version.
func (p *pair) limitsChecked() bool {
	newer := func(v version) bool { return v.dev || p.upstream.Checked.before(v.release) }
	return p.upstream == nil || !newer(p.producerVersion) && !newer(p.consumerVersion)
}
