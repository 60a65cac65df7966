//go:build interop

package interop

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestMain(m *testing.M) {
	testkit.LoopbackOnly()
	enginetest.Main(m)
}

type object = map[string]any

func installed(t *testing.T, pattern string) string {
	t.Helper()
	found, _ := filepath.Glob(pattern)
	if len(found) != 1 {
		t.Fatalf("%s is not installed: run make test-interop", pattern)
	}
	path, _ := filepath.Abs(found[0])
	return path
}

// awaitListening waits long, as Python's first imports are slow on a loaded machine.
func awaitListening(t *testing.T, p *testkit.Child, url string) {
	t.Helper()
	for deadline := time.Now().Add(3 * time.Minute); p.Running() && time.Now().Before(deadline); time.Sleep(200 * time.Millisecond) {
		if status, _ := testkit.Send(t.Context(), http.MethodGet, url, nil); status != 0 {
			return
		}
	}
	t.Fatalf("nothing listens at %s", url)
}

// bootstrapCase is an upstream server, and what an engine's ranks would send it.
type bootstrapCase struct {
	wheel    string
	flags    []string
	parallel engine.Parallel
	kv       engine.KV
	// early says that the sizes are known before the last rank has registered.
	early    bool
	ids      bool
	register func(ctx context.Context, url string, p engine.Parallel, w engine.Worker) (int, string)
}

func putRoute(ctx context.Context, url string, p engine.Parallel, w engine.Worker) (int, string) {
	return testkit.Send(ctx, http.MethodPut, url+"/route", object{
		"role": "Prefill", "rank_ip": w.Host, "rank_port": w.Ports["zmq"], "page_size": 64, "kv_cache_dtype": "bfloat16",
		"attn_tp_size": p.TP, "attn_tp_rank": w.Rank.TP, "attn_cp_size": p.PCP, "attn_cp_rank": w.Rank.PCP,
		"attn_dp_size": p.DP, "attn_dp_rank": w.Rank.DP, "pp_size": p.PP, "pp_rank": w.Rank.PP, "system_dp_size": 1, "system_dp_rank": 0,
	})
}

func TestMirrorsSGLang(t *testing.T) {
	t.Parallel()
	kv := engine.KV{DType: "bfloat16", DTypeSetting: "bfloat16", BlockSize: 64}
	for _, wheel := range []string{"sglang-0.5.10", "sglang-1.0.1"} {
		c := bootstrapCase{
			wheel: wheel, parallel: engine.Parallel{DP: 2, PP: 2, TP: 3, PCP: 2}, kv: kv,
			flags: []string{"--mirror", "sglang"}, register: putRoute,
		}
		t.Run(c.wheel, c.run)
	}
}

func TestMirrorsVLLM(t *testing.T) {
	t.Parallel()
	c := bootstrapCase{
		wheel: "vllm-0.36.0", parallel: engine.Parallel{DP: 2, PP: 2, TP: 3}, early: true, ids: true,
		flags: []string{"--mirror", "vllm-mooncake", "--dp", "2", "--pp", "2", "--tp", "3"},
		register: func(ctx context.Context, url string, _ engine.Parallel, w engine.Worker) (int, string) {
			return testkit.Send(ctx, http.MethodPost, url+"/register", object{
				"engine_id": w.EngineID, "dp_rank": w.Rank.DP, "pp_rank": w.Rank.PP, "tp_rank": w.Rank.TP,
				"addr": "tcp://" + net.JoinHostPort(w.Host, strconv.Itoa(w.Ports["zmq"])),
			})
		},
	}
	t.Run(c.wheel, c.run)
}

// run follows the server with a sidecar, through two runs of the engine.
func (c bootstrapCase) run(t *testing.T) {
	fleet := enginetest.NewFleet(t, registrytest.Start(t, registrytest.Options{}).URL)
	port, p := testkit.FreePort(t), c.parallel.WithDefaults()
	url := "http://" + testkit.Address(port)
	flags := append([]string{"--role", "prefill", "--model", "m", "--bootstrap", testkit.Address(port)}, c.flags...)
	sidecar := fleet.Agent("p0", flags, nil)
	boots := map[string]bool{}
	for life := range 2 {
		wheel := installed(t, ".venv-wheels/"+c.wheel+"/*.whl")
		server := testkit.Run(t, nil, installed(t, ".venv/bin/python"), "bootstrap_server.py", wheel, strconv.Itoa(port))
		awaitListening(t, server, url)
		stubs := server.Await(`.* runs with stubs for: .*`)
		if life == 0 {
			t.Log(stubs)
		}
		workers := c.workers(life)
		for i, w := range workers {
			if i == len(workers)-1 && c.early {
				fleet.Await("p0", engine.Incomplete, func(s *engine.Summary) bool { return cmp.Equal(s.Missing, []engine.Rank{w.Rank}) })
			}
			if status, reply := c.register(t.Context(), url, p, w); status != http.StatusOK {
				t.Fatalf("registering %v: %d %s", w.Rank, status, reply)
			}
		}
		ready := fleet.Await("p0", engine.Ready)
		boots[ready.BootID] = true

		sidecar.Kill()
		sidecar = fleet.Agent("p0", flags, nil)
		sidecar.Await(`"registered"`)
		got, _, err := fleet.Lookup(t.Context(), client.LookupQuery{Name: "p0", Conditions: client.Conditions{BootID: ready.BootID}})
		if err != nil {
			t.Fatalf("after the sidecar's restart: %v", err)
		}
		if diff := cmp.Diff([]any{workers, p, c.kv}, []any{got.Workers, got.Engine.Parallel, got.Engine.KV}); diff != "" {
			t.Errorf("the mirror differs (-registered +mirrored):\n%s", diff)
		}
		server.Kill()
		fleet.Await("p0", engine.Down, func(s *engine.Summary) bool { return s.Reason == engine.ReasonCrashed })
	}
	if len(boots) != 2 {
		t.Errorf("two runs had the boots %v", boots)
	}
}

func (c bootstrapCase) workers(life int) []engine.Worker {
	p := c.parallel.WithDefaults()
	workers := make([]engine.Worker, p.Size())
	for i := range workers {
		r := p.RankAt(i)
		workers[i] = engine.Worker{Rank: r, Host: []string{"192.0.2.10", "2001:db8::11"}[r.DP], Ports: map[string]int{"zmq": 17000 + 100*life + i}}
		if c.ids {
			workers[i].EngineID = fmt.Sprintf("life%d_dp%d", life, r.DP)
		}
	}
	return workers
}
