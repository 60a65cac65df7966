package vllm

import (
	"cmp"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/facts"
	"github.com/kvregistry/kvregistry/internal/agent/settings"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
)

const transferKey = "kv_transfer_config"

// errWithdrawnClass is for a command line with which vLLM would fail to import its connector.
var errWithdrawnClass = fmt.Errorf(`%w, as the class kvregistry.vllm is withdrawn: remove "kv_connector_module_path" `+
	"from --kv-transfer-config, since the plug-in is the same code and the agent turns it on", stock.ErrCannotStart)

// instance is an engine with its --kv-transfer-config decoded.
type instance struct {
	*stock.Engine
	// connectors are all of the engine's, and transfer is the one between engines.
	connectors []transfer
	transfer   transfer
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

// connector is the engine's, as far as its command line tells. vllm-ascend puts a protocol of its own under the name
// MooncakePullConnector. CANN's variables show that platform, and so does a vLLM that has no such connector itself.
func (e *instance) connector() engine.Connector {
	connector := e.transfer.connector()
	onAscend := e.Getenv("ASCEND_HOME_PATH") != "" || e.Getenv("ASCEND_TOOLKIT_HOME") != ""
	if connector == engine.MooncakePull && (onAscend || e.Answered() && !e.Settings.AtLeast(0, 36)) {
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

func withConnectors(read *stock.Engine) (*instance, error) {
	var outer transfer
	err := read.Settings.Decode(transferKey, &outer)
	e := &instance{Engine: read, connectors: outer.flattened()}
	if err != nil || len(e.connectors) == 0 {
		return e, err
	}
	if slices.ContainsFunc(append(e.connectors, outer), func(t transfer) bool { return t.Module == "kvregistry.vllm" }) {
		return e, errWithdrawnClass
	}
	e.transfer = slices.MinFunc(e.connectors, func(a, b transfer) int { return a.rank() - b.rank() })
	return e, nil
}

func (t *transfer) ours(key string) string {
	ours, _ := t.Extra.Ours.(map[string]any)
	text, _ := ours[key].(string)
	return strings.TrimSpace(text)
}

// describeOurs follows the plug-in's settings, so that an engine has one spec whether or not the plug-in runs.
func (e *instance) describeOurs(given *engine.Spec, f facts.Facts) {
	t, source := &e.transfer, e.Settings.Source(transferKey)
	if role, err := engine.ParseRole("role", t.ours("role")); err == nil {
		f.Set("role", role, source)
	}
	f.Set("kv.fabric", cmp.Or(e.Getenv("KVREGISTRY_FABRIC"), t.ours("fabric")), "the plug-in's settings")
	ours, _ := t.Extra.Ours.(map[string]any)
	labels, _ := ours["labels"].(map[string]any)
	for key, value := range labels {
		_, overruled := given.Labels[key]
		if text, ok := value.(string); ok && !overruled {
			f["labels."+key] = facts.Fact{Value: text, Source: source}
		}
	}
}

func (e *instance) describeTransfer(given *engine.Spec, r *stock.Report) {
	t, s, f, source := &e.transfer, e.Settings, r.Facts, e.Settings.Source(transferKey)
	switch connector := e.connector(); {
	case connector == "" && e.Recognized:
		r.SetStandalone(given, "the lack of a connector between engines")
	case connector == engine.Generic && given.Connector != "":
	case connector == engine.Generic:
		r.WarnIfStock("the agent does not know the connector %q, so it is served as generic, with few checks: "+
			"give --connector if it speaks a known protocol", t.Name)
		fallthrough
	default:
		f.Set("connector", connector, source)
	}
	if t.connector() != "" {
		f.Set("role", t.role(), source)
		e.describeOurs(given, f)
	}
	if e.Recognized && f.Text("role") == "" {
		r.NoRole = "vLLM runs without a kv_role in its --kv-transfer-config"
	}
	if s.Has("kv_offloading_size") && t.connector() != "" {
		r.Warn("--kv-offloading-size makes vLLM replace %s, so no KV reaches other engines: put both connectors into a MultiConnector",
			t.Name)
	}
	if t.connector() == engine.Mooncake {
		e.describeTransferMode(f)
	}
	if t.Role == "kv_both" {
		f.Allow("role", string(engine.Prefill), string(engine.Decode))
	}
	switch connector := cmp.Or(given.Connector, e.connector()); connector {
	case engine.NIXL, engine.NIXLPush:
		f.AddFeature("permute_local_kv", connector == engine.NIXL && settings.IsTrue(facts.Fact{Value: t.Permute}.String()), source)
		f.AddFeature("skip_compat_hash", t.Extra.Enforce == false || t.Extra.Enforce == 0.0, source)
	case engine.Mooncake, engine.MooncakePull:
		e.describeBootstrap(f)
	}
	if e.usesNIXL() {
		e.describeNIXL(given, r)
	}
	if cmp.Or(given.Role, engine.Role(f.Text("role"))).Produces() {
		e.describeWorkers(given, r)
	}
}

func (e *instance) describeBootstrap(f facts.Facts) {
	const variable = "VLLM_MOONCAKE_BOOTSTRAP_PORT"
	port, _ := strconv.Atoi(e.Getenv(variable))
	f.Set("bootstrap.port", port, variable)
	if host, digits, err := net.SplitHostPort(e.transfer.Extra.Bootstrap); err == nil {
		port, _ := strconv.Atoi(digits)
		f.Set("bootstrap.host", host, e.Settings.Source(transferKey))
		f.Set("bootstrap.port", port, e.Settings.Source(transferKey))
	}
}
