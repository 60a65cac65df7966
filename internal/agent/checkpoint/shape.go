package checkpoint

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/internal/agent/facts"
)

// The engines go by a model's class, which has defaults and code that config.json does not show.
// So each function here answers only where the file leaves no doubt. 0 and nil mean unknown.

// maxCount is far above any model's layers and heads.
const maxCount = 1 << 16

// count returns the first of the members that is given, if that is a count.
func (m Config) count(keys ...string) int {
	for _, key := range keys {
		if m.members[key] == nil {
			continue
		}
		if n, _ := m.members[key].(float64); n >= 1 && n <= maxCount && n == float64(int(n)) {
			return int(n)
		}
		return 0
	}
	return 0
}

func (m Config) modelType() string {
	name, _ := m.members["model_type"].(string)
	return name
}

// IsA reports whether the model has one of the types.
func (m Config) IsA(types ...string) bool { return slices.Contains(types, m.modelType()) }

func (m Config) list(key string) []any {
	items, _ := m.members[key].([]any)
	return items
}

// Layers is the number of layers.
func (m Config) Layers() int {
	switch {
	case m.IsA("chatglm", "longcat_flash"): // transformers gives LongCat twice as many hidden layers as the engines do.
		return m.count("num_layers")
	case m.IsA("nemotron_h") && m.members["num_hidden_layers"] == nil:
		return len(m.list("layers_block_type"))
	}
	return m.count("num_hidden_layers", "n_layer")
}

func (m Config) kvHeads() int {
	keys := []string{"n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num", "num_attention_groups"}
	_, stated := m.members["num_key_value_heads"]
	perLayer, _ := json.Marshal([]any{m.members["per_layer_config"], m.members["block_configs"]})
	switch {
	case strings.Contains(string(perLayer), "heads"), m.count("num_global_key_value_heads") > m.count(keys...):
		return 0
	case m.members["multi_query"] == true && m.members["new_decoder_architecture"] != true:
		if m.IsA("falcon", "gpt_bigcode") {
			return 1
		}
		return 0
	case m.nested && !stated: // A nested config is saved without the values that are its class's defaults.
		return m.count(keys...)
	}
	return m.count(append(keys, "num_attention_heads", "n_head")...)
}

// mlaTypes are the models that vLLM 0.36 runs with a latent cache. It expands that of some others, such as MiniCPM3.
var mlaTypes = strings.Fields(`axk1 bailing_hybrid deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 deepseek_v41 dots3_note
	glm4_moe_lite glm5_next glm5_next_text glm_moe_dsa hy_v4 hy_v4_flash kimi_k2 kimi_linear longcat_flash mistral_large_4 pangu_ultra_moe`)

// ListedAsMLA reports whether the model is of a type that every engine runs with a latent cache.
func (m Config) ListedAsMLA() bool { return m.IsA(mlaTypes...) }

func (m Config) mla() *bool {
	_, stated := m.members["kv_lora_rank"]
	latent := m.count("kv_lora_rank") > 0 || len(m.list("compress_ratios")) > 0 || m.members["compress_rates"] != nil
	switch {
	case !latent && (m.members["kv_lora_rank"] != nil || !stated && m.IsA(mlaTypes...)):
		return nil
	case latent && (m.members["use_mla"] == false || m.members["is_causal"] == false):
		return nil
	}
	return &latent
}

var (
	// stateType matches the families that the engines give a state cache.
	stateType = regexp.MustCompile(
		`mamba|^(falcon_h1|[jbz]amba2?|granitemoehybrid|nemotron_h|jet_nemotron|kimi_linear|lfm[23]|qwen3_next|qwen3_5|glm5_next)`)
	// stateLayer and attentionLayer match the entries of a list of layers. The rest are not known.
	stateLayer     = regexp.MustCompile(`mamba|linear|lightning|conv|recurrent|^hybrid$`)
	attentionLayer = regexp.MustCompile(
		`^((full|sliding|chunked|indexed|heavily_compressed|compressed_sparse|deepseek_sparse)_)?attention$|^(mlp|moe)$`)
	// stateHint matches the members that suggest state layers, but that a model without any may have too.
	stateHint = regexp.MustCompile(
		`mamba|^ssm_|conv_|^linear_(attn|num|key|value)_|^hybrid_override_pattern|^full_attention_interval|^layer_group_size`)
)

// hybrid reports whether some layers keep a state in place of KV.
func (m Config) hybrid() *bool {
	// The engines disagree on whether a short convolution counts.
	if strings.HasPrefix(m.modelType(), "inkling") || m.members["sconv_kernel_size"] != nil {
		return nil
	}
	state, allKnown, listed := m.readLayerLists()
	linear, _ := m.members["linear_attn_config"].(map[string]any)
	kda, _ := linear["kda_layers"].([]any)
	pattern, _ := m.members["hybrid_override_pattern"].(string)
	family := stateType.MatchString(m.modelType())
	switch {
	case state:
		return new(true)
	case listed && allKnown && (!family || m.IsA("granitemoehybrid")):
		return new(false)
	case listed, pattern != "" && !strings.Contains(pattern, "M"), linear != nil && len(kda) == 0, m.count("full_attention_interval") == 1:
		return nil
	case family, pattern != "", len(kda) > 0, m.count("mamba_d_state", "ssm_state_size", "linear_conv_kernel_dim", "conv_L_cache") > 0,
		m.IsA("bailing_hybrid", "bailing_moe_linear") && m.count("layer_group_size") > 1:
		return new(true)
	}
	for key, value := range m.members {
		if value != nil && stateHint.MatchString(key) {
			return nil
		}
	}
	return new(false)
}

func (m Config) readLayerLists() (state, allKnown, listed bool) {
	allKnown = true
	for _, key := range []string{"layer_types", "layers_block_type", "block_types", "mixer_types", "attn_type_list"} {
		for _, layer := range m.list(key) {
			name, _ := layer.(string)
			if number, ok := layer.(float64); ok && key == "attn_type_list" {
				name = map[float64]string{0: "linear_attention", 1: "full_attention"}[number]
			}
			state, allKnown, listed = state || stateLayer.MatchString(name), allKnown && attentionLayer.MatchString(name), true
		}
	}
	// Falcon-H1 has a Mamba mixer beside the attention of every layer, which its list calls attention.
	return state || m.IsA("falcon_h1"), allKnown, listed
}

// Describe adds the model's shape to f.
func (m Config) Describe(f facts.Facts) (warnings []string) {
	const unknown = "the model's layers and heads stay unknown, as "
	if m.problem != nil {
		warnings = append(warnings, unknown+m.problem.Error())
	}
	if given := m.members["num_hidden_layers"]; given != nil && m.count("num_hidden_layers") == 0 {
		warnings = append(warnings, unknown+"num_hidden_layers in "+m.Path+" is not a count")
	}
	if m.Layers() == 0 { // The file has another form, or leaves the sizes to the model's code.
		return warnings
	}
	f.Set("model.layers", m.Layers(), m.Path)
	f.Set("model.kv_heads", m.kvHeads(), m.Path)
	for field, value := range map[string]*bool{"model.mla": m.mla(), "model.hybrid": m.hybrid()} {
		if value != nil {
			f.Set(field, *value, m.Path)
		}
	}
	return warnings
}
