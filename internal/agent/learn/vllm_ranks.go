package learn

import (
	"cmp"
	"strconv"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/mirror"
)

const (
	sideChannelHost = "VLLM_NIXL_SIDE_CHANNEL_HOST"
	sideChannelPort = 5600
)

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
		r.warn(noRanks + "vLLM keeps a random engine id to itself: put an engine_id that is new at each start into --kv-transfer-config")
		return
	case spread || host == "" || max(sizes.DP, sizes.PP, sizes.TP) > most || sizes.Size() > most:
		r.warn(noRanks + "the command line does not say where its ranks are: list the workers in a file")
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
