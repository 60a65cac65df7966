package mirror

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
)

// mooncakeReader reads the server of vLLM's MooncakeConnector. Its reply has no
// sizes, so only the spec can say whether the ranks are all there.
type mooncakeReader struct{ server }

func (m *mooncakeReader) Read(ctx context.Context) (Reading, error) {
	status, body, err := m.get(ctx, "/query", nil)
	if err != nil {
		return Reading{}, err
	}
	var byDP map[int]struct {
		EngineID string                 `json:"engine_id"`
		ByTPByPP map[int]map[int]string `json:"worker_addr"`
	}
	if status != http.StatusOK || json.Unmarshal(body, &byDP) != nil {
		return Reading{}, m.unexpected(Mooncake, status, body)
	}
	var workers []engine.Worker
	for dp, entry := range byDP {
		for tp, byPP := range entry.ByTPByPP {
			for pp, addr := range byPP {
				rank := engine.Rank{DP: dp, PP: pp, TP: tp}
				host, digits, _ := net.SplitHostPort(strings.TrimPrefix(addr, "tcp://"))
				port, err := strconv.Atoi(digits)
				if err != nil {
					return Reading{}, fmt.Errorf("%s gives rank %v the address %.80q: want tcp://host:port", m.address, rank, addr)
				}
				workers = append(workers, engine.Worker{Rank: rank, Host: host, Ports: map[string]int{portName: port}, EngineID: entry.EngineID})
			}
		}
	}
	slices.SortFunc(workers, func(a, b engine.Worker) int {
		return cmp.Or(cmp.Compare(a.Rank.DP, b.Rank.DP), cmp.Compare(a.Rank.PP, b.Rank.PP), cmp.Compare(a.Rank.TP, b.Rank.TP))
	})
	return Reading{Workers: workers}, nil
}
