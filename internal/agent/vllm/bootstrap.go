package vllm

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
	"github.com/kvregistry/kvregistry/internal/agent/stock"
)

// Bootstrap implements stock.Kind.
func (Kind) Bootstrap() *stock.Bootstrap { return bootstrap }

const bootstrapName = "vllm-mooncake"

var bootstrap = &stock.Bootstrap{
	Name: bootstrapName, Connectors: []engine.Connector{engine.Mooncake, engine.MooncakePull},
	NewReader: func(at probe.Server) stock.RankReader { return &mooncakeReader{at} },
}

// mooncakeReader reads the server of vLLM's MooncakeConnector. Its reply has no
// sizes, so only the spec can say whether the ranks are all there.
type mooncakeReader struct{ server probe.Server }

func (m *mooncakeReader) Read(ctx context.Context) (stock.Reading, error) {
	status, body, err := m.server.Request(ctx, "/query")
	if err != nil {
		return stock.Reading{}, err
	}
	var byDP map[int]struct {
		EngineID string                 `json:"engine_id"`
		ByTPByPP map[int]map[int]string `json:"worker_addr"`
	}
	if status != http.StatusOK || json.Unmarshal(body, &byDP) != nil {
		return stock.Reading{}, stock.NoBootstrapServer(bootstrapName, m.server, status, body)
	}
	var workers []engine.Worker
	for dp, entry := range byDP {
		for tp, byPP := range entry.ByTPByPP {
			for pp, addr := range byPP {
				rank := engine.Rank{DP: dp, PP: pp, TP: tp}
				host, digits, _ := net.SplitHostPort(strings.TrimPrefix(addr, "tcp://"))
				port, err := strconv.Atoi(digits)
				if err != nil {
					return stock.Reading{}, fmt.Errorf("%s gives rank %v the address %.80q: want tcp://host:port",
						m.server.Base, rank, addr)
				}
				ports := map[string]int{stock.RankPort: port}
				workers = append(workers, engine.Worker{Rank: rank, Host: host, Ports: ports, EngineID: entry.EngineID})
			}
		}
	}
	slices.SortFunc(workers, func(a, b engine.Worker) int {
		return cmp.Or(cmp.Compare(a.Rank.DP, b.Rank.DP), cmp.Compare(a.Rank.PP, b.Rank.PP), cmp.Compare(a.Rank.TP, b.Rank.TP))
	})
	return stock.Reading{Workers: workers}, nil
}
