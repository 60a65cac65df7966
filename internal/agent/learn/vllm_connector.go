package learn

import (
	"cmp"
	"net"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/mirror"
)

const (
	transferKey     = "kv_transfer_config"
	sideChannelHost = "VLLM_NIXL_SIDE_CHANNEL_HOST"
	sideChannelPort = 5600
)

// NoRanks begins the warning about a producer whose ranks are needed and cannot be learned.
const NoRanks = "POST /transfers cannot name this producer, as "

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
		// Ours has the settings of kvregistry's connector, which checks them itself.
		Ours any `json:"kvregistry"`
	} `json:"kv_connector_extra_config"`
}

// connector is empty for one that the registry has no rules for.
func (t *transfer) connector() engine.Connector {
	if t.Name == "NixlConnector" && t.Extra.Mode == "push" {
		return engine.NIXLPush
	}
	return map[string]engine.Connector{
		"NixlConnector": engine.NIXL, "NixlPullConnector": engine.NIXL, "NixlPushConnector": engine.NIXLPush,
		"MooncakeConnector": engine.Mooncake, "FlagCXConnector": engine.FlagCX,
		"MooncakeConnectorV1": engine.Ascend, "MooncakeLayerwiseConnector": engine.AscendLayerwise,
	}[t.Name]
}

// betweenEngines returns the first connector with rules, looking inside a MultiConnector, or else t.
func (t transfer) betweenEngines() transfer {
	for _, inner := range t.Extra.Connectors {
		if found := inner.betweenEngines(); found.connector() != "" {
			found.Role, found.EngineID = cmp.Or(found.Role, t.Role), cmp.Or(found.EngineID, t.EngineID)
			return found
		}
	}
	return t
}

func (e *Engine) readTransfer() error {
	var outer transfer
	if err := e.settings.decode(transferKey, &outer); err != nil {
		return err
	}
	t := outer.betweenEngines()
	e.transfer = t
	switch {
	case t.Module == "kvregistry.vllm":
		e.Registrar = Itself
		ours, _ := t.Extra.Ours.(map[string]any)
		e.Name, _ = ours["name"].(string)
		if endpoint, _ := ours["endpoint"].(string); endpoint != "" {
			e.settings.set("endpoint", e.settings.source(transferKey), strings.TrimSpace(endpoint))
		}
	case t.Name == "" || t.connector() != "":
		e.Registrar = Agent
	}
	return nil
}

func (e *Engine) describeTransfer(given *engine.Spec, r *Report) {
	t, s, f, source := &e.transfer, e.settings, r.Facts, e.settings.source(transferKey)
	if t.connector() != "" {
		f.Set("connector", t.connector(), source)
		f.Set("role", map[string]engine.Role{"kv_producer": engine.Prefill, "kv_consumer": engine.Decode, "kv_both": engine.Both}[t.Role], source)
	}
	if e.recognized && f.Text("role") == "" {
		r.NoRole = "vLLM runs without a --kv-transfer-config that has a kv_role and a connector between engines"
	}
	// A connector from another module may register itself, but none of vLLM's own does.
	if t.Name != "" && t.Module == "" && t.connector() == "" && given.Role == "" {
		r.warn("the agent does not know the connector %q: check its spelling, or give --role unless the engine registers itself", t.Name)
	}
	if t.Role == "kv_both" {
		f.allow("role", string(engine.Prefill), string(engine.Decode))
	}
	const byVersion = "the engine's version"
	switch connector := cmp.Or(given.Connector, t.connector()); connector {
	case engine.NIXL, engine.NIXLPush:
		pulls := connector == engine.NIXL
		f.addFeature("unequal_dcp", pulls && s.atLeast(0, 33), byVersion)
		f.addFeature("pipeline_pull", pulls && s.atLeast(0, 35), byVersion)
		f.addFeature("permute_local_kv", pulls && isTrue(Fact{Value: t.Permute}.String()), source)
		f.addFeature("skip_compat_hash", t.Extra.Enforce == false || t.Extra.Enforce == 0.0, source)
	case engine.Mooncake:
		f.addFeature("replicated_heads", s.atLeast(0, 33), byVersion)
		f.addFeature("unequal_pp", s.atLeast(0, 33), byVersion)
		e.describeBootstrap(f)
	case engine.Ascend:
		f.addFeature("pcp_replicas", s.atLeast(0, 35), byVersion)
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

func (e *Engine) usesNIXL() bool {
	return e.transfer.connector() == engine.NIXL || e.transfer.connector() == engine.NIXLPush
}

// sideChannel returns the host on which NIXL's side channel will listen, and whether the agent must set it.
// vLLM's default is localhost, with which a peer on another machine dials itself.
func (e *Engine) sideChannel(spec *engine.Spec) (host string, ours bool) {
	at, _ := spec.EndpointAddress()
	switch given := e.getenv(sideChannelHost); {
	case given != "", engine.IsLoopback(at.Host):
		return cmp.Or(given, "localhost"), false
	case e.settings.text("dp_backend") == "ray": // Ray would carry one node's address to the others.
		return "", false
	case isOwnAddress(at.Host):
		return at.Host, true
	}
	host, _, _ = e.ownAddress("VLLM_HOST_IP")
	return cmp.Or(host, "localhost"), host != ""
}

// Env returns the variables that the engine needs in order to be reached by peers of the given spec's endpoint.
func (e *Engine) Env(spec *engine.Spec) []string {
	if !e.usesNIXL() {
		return nil
	}
	if host, ours := e.sideChannel(spec); ours {
		return []string{sideChannelHost + "=" + host}
	}
	return nil
}

func (e *Engine) checkNIXL(given *engine.Spec, r *Report) {
	at, hasEndpoint := given.EndpointAddress()
	if host, _ := e.sideChannel(given); engine.IsLoopback(host) && hasEndpoint && !engine.IsLoopback(at.Host) {
		r.warn("NIXL's side channel is on %s, so a peer on another machine would dial itself: set %s to this machine's address", host, sideChannelHost)
	}
	if e.transfer.Role == "kv_both" && max(e.settings.size("pp"), e.settings.size("pcp")) > 1 {
		r.warn("vLLM refuses kv_both with pipeline or prefill context parallelism: set kv_role to kv_producer")
	}
}

// describeWorkers lists a producer's ranks for the connectors whose requests must name them.
// It never asks NIXL's side channel, whose listener ends on a request that it does not expect.
func (e *Engine) describeWorkers(given *engine.Spec, r *Report) {
	t, s := &e.transfer, e.settings
	pushes := t.connector() == engine.NIXLPush
	if !pushes && t.connector() != engine.FlagCX {
		return
	}
	at, _ := given.EndpointAddress()
	host, variable, base := at.Host, "FLAGCX_BOOTSTRAP_PORT", mirror.DefaultPort
	if pushes {
		host, _ = e.sideChannel(given)
		variable, base = "VLLM_NIXL_SIDE_CHANNEL_PORT", sideChannelPort
	}
	port, _ := strconv.Atoi(e.getenv(variable))
	sizes := engine.Parallel{DP: s.size("dp"), PP: s.size("pp"), TP: s.size("tp")}.WithDefaults()
	spread := s.size("nnodes") > 1 || s.has("dp_local") || s.has("dp_rank") || s.text("dp_backend") == "ray" || s.text("distributed_executor_backend") == "ray"
	switch most := (engine.Limits{}).WithDefaults().Workers; {
	case pushes && t.EngineID == "":
		r.warn(NoRanks + "vLLM keeps a random engine id to itself: put an engine_id that is new at each start into --kv-transfer-config")
		return
	case spread || host == "" || max(sizes.DP, sizes.PP, sizes.TP) > most || sizes.Size() > most:
		r.warn(NoRanks + "the command line does not say where its ranks are: list the workers in a file")
		return
	}
	for i := range sizes.Size() {
		w := engine.Worker{Rank: sizes.RankAt(i), Host: host}
		offset := w.Rank.DP*sizes.TP + w.Rank.TP
		if pushes {
			offset, w.EngineID = w.Rank.DP, t.EngineID
		}
		if pushes && sizes.DP > 1 {
			w.EngineID += "_dp" + strconv.Itoa(w.Rank.DP)
		}
		w.Ports = map[string]int{"side_channel": cmp.Or(port, base) + offset}
		r.Workers = append(r.Workers, w)
	}
}
