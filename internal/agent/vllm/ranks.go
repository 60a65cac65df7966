package vllm

import (
	"cmp"
	"strconv"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
)

const (
	sideChannelHost = "VLLM_NIXL_SIDE_CHANNEL_HOST"
	sideChannelPort = "VLLM_NIXL_SIDE_CHANNEL_PORT"
	noRanks         = "POST /transfers cannot name this producer, as "
)

func (e *instance) usesNIXL() bool {
	return e.transfer.connector() == engine.NIXL || e.transfer.connector() == engine.NIXLPush
}

func (e *instance) usesRay() bool {
	return e.Settings.Text("dp_backend") == "ray" || e.Settings.Text("distributed_executor_backend") == "ray"
}

// nodeRank is 0 on a node with an API server. Nodes that only add DP ranks have no --node-rank, and are numbered by their first rank.
func (e *instance) nodeRank() int {
	s := e.Settings
	if !s.On("headless") && (!s.Has("api_server_count") || s.Number("api_server_count") > 0) {
		return 0
	}
	perNode := s.Size("dp_local")
	return max(cmp.Or(s.Number("node_rank"), (s.Number("dp_start")+perNode-1)/perNode), 1)
}

// localRanks lists the DP ranks whose schedulers run on this node.
func (e *instance) localRanks() (ranks []int) {
	s := e.Settings
	dp, nodes, node := s.Size("dp"), s.Size("nnodes"), s.Number("node_rank")
	first, count := 0, dp
	switch {
	case s.Has("dp_rank"):
		first, count = s.Number("dp_rank"), 1
	case s.Has("dp_start"):
		first, count = s.Number("dp_start"), s.Size("dp_local")
	case s.Has("dp_local") && nodes <= dp:
		first, count = node*s.Number("dp_local"), s.Number("dp_local")
	case nodes > 1: // A rank that spans nodes has its scheduler on the first of them.
		first = (node*dp + nodes - 1) / nodes
		count = ((node+1)*dp+nodes-1)/nodes - first
	}
	for local := range min(count, engine.Limits{}.WithDefaults().Workers) {
		ranks = append(ranks, first+local)
	}
	return ranks
}

// Variables implements stock.Kind. With NIXL's default, which is localhost, a peer on another machine dials itself.
func (Kind) Variables(read *stock.Engine, address string) map[string]string {
	e, _ := withConnectors(read) // Read has refused what fails.
	// Ray would carry one node's address to the others.
	if !e.usesNIXL() || e.Getenv(sideChannelHost) != "" || e.Settings.Text("dp_backend") == "ray" {
		return nil
	}
	if fabric := e.Getenv(hostVariable); fabric != "" && !engine.IsLoopback(fabric) && e.Listener.Host != address {
		address = fabric
	}
	return map[string]string{sideChannelHost: address}
}

// sideChannel is where the scheduler of a DP rank listens. Its host is empty where Ray places the ranks.
func (e *instance) sideChannel(dp int) engine.HostPort {
	const defaultBase = 5600
	base, _ := strconv.Atoi(e.Getenv(sideChannelPort))
	at := engine.HostPort{Host: e.Getenv(sideChannelHost), Port: cmp.Or(base, defaultBase) + dp}
	if at.Host == "" && e.Settings.Text("dp_backend") != "ray" {
		at.Host = "localhost"
	}
	return at
}

func (e *instance) describeNIXL(given *engine.Spec, r *stock.Report) {
	at, hasEndpoint := given.EndpointAddress()
	host := e.sideChannel(0).Host
	if engine.IsLoopback(host) && hasEndpoint && !engine.IsLoopback(at.Host) {
		r.Warn("NIXL's side channel is on %s, so a peer on another machine would dial itself: set %s to this machine's address",
			host, sideChannelHost)
	}
	if e.Settings.Text("dp_backend") != "ray" {
		for _, dp := range e.localRanks() {
			r.SideChannels = append(r.SideChannels, e.sideChannel(dp))
		}
	}
	if e.transfer.Role == "kv_both" && max(e.Settings.Size("pp"), e.Settings.Size("pcp")) > 1 {
		r.Warn("vLLM refuses kv_both with pipeline or prefill context parallelism: set kv_role to kv_producer")
	}
}

// describeWorkers lists a producer's ranks for the connectors whose requests must name them.
// It never asks NIXL's side channel, whose listener ends on a request that it does not expect.
func (e *instance) describeWorkers(given *engine.Spec, r *stock.Report) {
	t, s := &e.transfer, e.Settings
	pushes := t.connector() == engine.NIXLPush
	if !pushes && t.connector() != engine.FlagCX {
		return
	}
	at, _ := given.EndpointAddress()
	host := at.Host
	if pushes {
		host = e.sideChannel(0).Host
	}
	base, _ := strconv.Atoi(e.Getenv("FLAGCX_BOOTSTRAP_PORT"))
	sizes := engine.Parallel{DP: s.Size("dp"), PP: s.Size("pp"), TP: s.Size("tp")}.WithDefaults()
	spread := s.Size("nnodes") > 1 || s.Has("dp_local") || s.Has("dp_rank") || e.usesRay()
	switch most := (engine.Limits{}).WithDefaults().Workers; {
	case pushes && t.EngineID == "":
		r.WarnIfStock(noRanks + "vLLM keeps a random engine id to itself: " +
			"put an engine_id that is new at each start into --kv-transfer-config")
		return
	case spread || host == "" || max(sizes.DP, sizes.PP, sizes.TP) > most || sizes.Size() > most:
		r.WarnIfStock(noRanks + "the command line does not say where its ranks are: list the workers in a file")
		return
	}
	for i := range sizes.Size() {
		w := engine.Worker{Rank: sizes.RankAt(i), Host: host}
		port := cmp.Or(base, stock.DefaultBootstrapPort) + w.Rank.DP*sizes.TP + w.Rank.TP
		if pushes {
			port, w.EngineID = e.sideChannel(w.Rank.DP).Port, t.EngineID
		}
		if pushes && sizes.DP > 1 {
			w.EngineID += "_dp" + strconv.Itoa(w.Rank.DP)
		}
		w.Ports = map[string]int{"side_channel": port}
		r.Workers = append(r.Workers, w)
	}
}
