package learn

import (
	"cmp"
	"errors"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

const transferKey = "kv_transfer_config"

// ErrWithdrawnClass is for a command line with which vLLM would fail to import its connector.
var ErrWithdrawnClass = errors.New(`the class kvregistry.vllm is withdrawn: remove "kv_connector_module_path" ` +
	"from --kv-transfer-config, as the plug-in is the same code and the agent turns it on")

// These begin the warnings that hold only if the agent registers the engine.
const (
	noRanks = "POST /transfers cannot name this producer, as "
	noRules = "the agent does not know the connector "
)

// IsAboutStock reports whether a warning is void once the engine has registered itself.
func IsAboutStock(warning string) bool {
	return strings.HasPrefix(warning, noRanks) || strings.HasPrefix(warning, noRules)
}

// transfer is vLLM's --kv-transfer-config.
type transfer struct {
	Name     string `json:"kv_connector"`
	Module   string `json:"kv_connector_module_path"`
	Role     string `json:"kv_role"`
	EngineID string `json:"engine_id"`
	Permute  any    `json:"enable_permute_local_kv"`
	Extra    struct {
		Mode       string     `json:"transfer_mode"`
		Enforce    any        `json:"enforce_handshake_compat"`
		Bootstrap  string     `json:"bootstrap_server_address"`
		Connectors []transfer `json:"connectors"`
		// Ours has the settings of kvregistry's plug-in, which checks them itself.
		Ours any `json:"kvregistry"`
	} `json:"kv_connector_extra_config"`
}

// localConnectors move no KV between engines: they offload it, or make it up for a benchmark. Stores such as
// LMCache are not among them, since a prefill and a decode engine can meet in one.
var localConnectors = strings.Fields(`OffloadingConnector SimpleCPUOffloadConnector HiSparseConnector PreemptOffloadConnector
	DecodeBenchConnector PrefillBenchConnector ExampleHiddenStatesConnector`)

// connector is Generic for one that the registry has no rules for, and empty for one that reaches no other engine.
func (t *transfer) connector() engine.Connector {
	switch {
	case t.Name == "" || slices.Contains(localConnectors, t.Name):
		return ""
	case t.Name == "NixlConnector" && t.Extra.Mode == "push":
		return engine.NIXLPush
	}
	return cmp.Or(map[string]engine.Connector{
		"NixlConnector": engine.NIXL, "NixlPullConnector": engine.NIXL, "NixlPushConnector": engine.NIXLPush,
		"MooncakeConnector": engine.Mooncake, "FlagCXConnector": engine.FlagCX,
		"MooncakeConnectorV1": engine.Ascend, "MooncakeLayerwiseConnector": engine.AscendLayerwise,
		"MooncakePullConnector": engine.MooncakePull, "MooncakeHybridConnector": engine.AscendHybrid,
	}[t.Name], engine.Generic)
}

// Connector is the engine's, as far as its command line tells. vllm-ascend puts a protocol of its own under the name
// MooncakePullConnector. CANN's variables show that platform, and so does a vLLM that has no such connector itself.
func (e *Engine) Connector() engine.Connector {
	connector := e.transfer.connector()
	onAscend := e.getenv("ASCEND_HOME_PATH") != "" || e.getenv("ASCEND_TOOLKIT_HOME") != ""
	if connector == engine.MooncakePull && (onAscend || e.Answered() && !e.settings.atLeast(0, 36)) {
		return engine.Generic
	}
	return connector
}

func (t *transfer) role() engine.Role {
	return map[string]engine.Role{"kv_producer": engine.Prefill, "kv_consumer": engine.Decode, "kv_both": engine.Both}[t.Role]
}

// flattened lists the connectors inside a MultiConnector, or else t.
func (t transfer) flattened() (all []transfer) {
	for _, inner := range t.Extra.Connectors {
		inner.Role, inner.EngineID = cmp.Or(inner.Role, t.Role), cmp.Or(inner.EngineID, t.EngineID)
		all = append(all, inner.flattened()...)
	}
	if len(all) == 0 && t.Name != "" {
		return []transfer{t}
	}
	return all
}

// rank is lowest for the connector that pairs the engine. A store beside it is usually kv_both.
func (t *transfer) rank() int {
	switch connector := t.connector(); {
	case connector == "":
		return 3
	case connector != engine.Generic:
		return 0
	case t.role() != engine.Both:
		return 1
	}
	return 2
}

func (e *Engine) readTransfer() error {
	var outer transfer
	if err := e.settings.decode(transferKey, &outer); err != nil {
		return err
	}
	e.connectors, e.Registrar = outer.flattened(), Agent
	if len(e.connectors) == 0 {
		return nil
	}
	if slices.ContainsFunc(append(e.connectors, outer), func(t transfer) bool { return t.Module == "kvregistry.vllm" }) {
		return ErrWithdrawnClass
	}
	t := slices.MinFunc(e.connectors, func(a, b transfer) int { return a.rank() - b.rank() })
	e.transfer, e.Name = t, t.ours("name")
	if endpoint := t.ours("endpoint"); endpoint != "" {
		e.settings.set("endpoint", e.settings.source(transferKey), endpoint)
	}
	if t.connector() == "" || t.connector() == engine.Generic && t.Module != "" {
		e.Registrar = MaybeItself
	}
	return nil
}

func (t *transfer) ours(key string) string {
	settings, _ := t.Extra.Ours.(map[string]any)
	text, _ := settings[key].(string)
	return strings.TrimSpace(text)
}

// describeOurs follows the plug-in's settings, so that an engine has one spec whether or not the plug-in runs.
func (e *Engine) describeOurs(given *engine.Spec, f Facts) {
	t, source := &e.transfer, e.settings.source(transferKey)
	if role, err := engine.ParseRole("role", t.ours("role")); err == nil {
		f.Set("role", role, source)
	}
	f.Set("kv.fabric", cmp.Or(e.getenv("KVREGISTRY_FABRIC"), t.ours("fabric")), "the plug-in's settings")
	settings, _ := t.Extra.Ours.(map[string]any)
	labels, _ := settings["labels"].(map[string]any)
	for key, value := range labels {
		_, overruled := given.Labels[key]
		if text, ok := value.(string); ok && !overruled {
			f["labels."+key] = Fact{Value: text, Source: source}
		}
	}
}

func (e *Engine) describeTransfer(given *engine.Spec, r *Report) {
	t, s, f, source := &e.transfer, e.settings, r.Facts, e.settings.source(transferKey)
	switch connector := e.Connector(); {
	case connector == "" && t.Name != "" && given.Role == "":
		r.warn("the connector %q moves no KV between engines, so the engine has no role: add one that does, or give --role", t.Name)
	case connector == engine.Generic && given.Connector != "":
	case connector == engine.Generic:
		r.warn(noRules+"%q, so it is served as generic, with few checks: give --connector if it speaks a known protocol", t.Name)
		fallthrough
	default:
		f.Set("connector", connector, source)
	}
	if t.connector() != "" {
		f.Set("role", t.role(), source)
		e.describeOurs(given, f)
	}
	if e.recognized && f.Text("role") == "" {
		r.NoRole = "vLLM runs without a --kv-transfer-config that has a kv_role and a connector between engines"
	}
	if s.has("kv_offloading_size") && t.connector() != "" {
		r.warn("--kv-offloading-size makes vLLM replace %s, so no KV reaches other engines: put both connectors into a MultiConnector", t.Name)
	}
	if t.connector() == engine.Mooncake {
		e.describeTransferMode(f)
	}
	if t.Role == "kv_both" {
		f.allow("role", string(engine.Prefill), string(engine.Decode))
	}
	switch connector := cmp.Or(given.Connector, e.Connector()); connector {
	case engine.NIXL, engine.NIXLPush:
		f.addFeature("permute_local_kv", connector == engine.NIXL && isTrue(Fact{Value: t.Permute}.String()), source)
		f.addFeature("skip_compat_hash", t.Extra.Enforce == false || t.Extra.Enforce == 0.0, source)
	case engine.Mooncake, engine.MooncakePull:
		e.describeBootstrap(f)
	}
	if e.usesNIXL() {
		e.checkNIXL(given, r)
	}
	if cmp.Or(given.Role, engine.Role(f.Text("role"))).Produces() {
		e.describeWorkers(given, r)
	}
}

func (e *Engine) describeBootstrap(f Facts) {
	const variable = "VLLM_MOONCAKE_BOOTSTRAP_PORT"
	port, _ := strconv.Atoi(e.getenv(variable))
	f.Set("bootstrap.port", port, variable)
	if host, digits, err := net.SplitHostPort(e.transfer.Extra.Bootstrap); err == nil {
		port, _ := strconv.Atoi(digits)
		f.Set("bootstrap.host", host, e.settings.source(transferKey))
		f.Set("bootstrap.port", port, e.settings.source(transferKey))
	}
}
