package agent_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/plan"
)

// expectVerdict asks the registry about p and d, and wants the text in one of its reasons.
func expectVerdict(t *testing.T, fleet *enginetest.Fleet, want plan.Outcome, text string) {
	t.Helper()
	fleet.Await("p", engine.Ready)
	fleet.Await("d", engine.Ready)
	got, _, err := fleet.Plan(t.Context(), "p", "d")
	if err != nil || got.Verdict != want || !strings.Contains(fmt.Sprint(got.Reasons, got.Doubts), text) {
		t.Errorf("got %+v and %v, want %s for %q", got, err, want, text)
	}
}

func TestOtherWeightsUnderOneNameMakeTwoPools(t *testing.T) {
	for how, start := range map[string]func(t *testing.T, role engine.Role, seed string) []string{
		"two caches with other weights as main": func(t *testing.T, role engine.Role, seed string) []string {
			cache := t.TempDir()
			enginetest.CacheModel(t, cache, "commit-"+string(role), seed)
			return vllmCommand(t, "HF_HUB_CACHE="+cache, startVLLM(t, role, recorded{}).Port, nixlConfig(role))
		},
		"two folders under one served name": func(t *testing.T, role engine.Role, seed string) []string {
			folder := enginetest.WriteModel(t, t.TempDir(), seed)
			return sglangCommand(t, startSGLang(t, role, recorded{"model_path": folder}), "--model-path", folder)
		},
	} {
		t.Run(how, func(t *testing.T) {
			fleet, _ := newFleet(t)
			for _, seed := range []string{"v1", "v2"} {
				for _, role := range []engine.Role{engine.Prefill, engine.Decode} {
					fleet.Agent(seed+"-"+string(role), nil, start(t, role, seed))
					fleet.Await(seed+"-"+string(role), engine.Ready)
				}
			}
			pools, _, err := fleet.Pools(t.Context(), client.Filter{})
			if err != nil {
				t.Fatal(err)
			}
			var got []string
			for _, pool := range pools.Pools {
				got = append(got, fmt.Sprint(pool.Prefill, pool.Decode))
			}
			slices.Sort(got)
			if want := []string{"[v1-prefill] [v1-decode]", "[v2-prefill] [v2-decode]"}; !slices.Equal(got, want) {
				t.Errorf("got the pools %q, want %q", got, want)
			}
		})
	}
}

func TestSettingsThatVLLMComparesAtItsHandshakeKeepAPairApart(t *testing.T) {
	const eagle = `-sc {"method":"eagle3","model":"org/%s"}`
	for name, c := range map[string]struct {
		onP, onD, field string
		want            plan.Outcome
	}{
		"the hybrid manager off on one side":   {"--disable-hybrid-kv-cache-manager", "", "hybrid_manager", plan.Fails},
		"the hybrid manager on, as by default": {"--no-disable-hybrid-kv-cache-manager", "", "", plan.Pairs},
		"two draft models":                     {fmt.Sprintf(eagle, "a"), fmt.Sprintf(eagle, "b"), "draft_model", plan.Fails},
		"one draft model":                      {fmt.Sprintf(eagle, "a"), fmt.Sprintf(eagle, "a"), "", plan.Pairs},
	} {
		t.Run(name, func(t *testing.T) {
			fleet, _ := newFleet(t)
			for role, flags := range map[engine.Role]string{engine.Prefill: c.onP, engine.Decode: c.onD} {
				e := startVLLM(t, role, recorded{"version": "0.36.0"})
				fleet.Agent(string(role[:1]), nil, vllmCommand(t, "", e.Port, nixlConfig(role), strings.Fields(flags)...))
			}
			expectVerdict(t, fleet, c.want, c.field)
		})
	}
}

func TestAContextLengthOnOneSideIsADoubt(t *testing.T) {
	fleet, _ := newFleet(t)
	fleet.Agent("p", nil, sglangCommand(t, startSGLang(t, engine.Prefill, recorded{"max_model_len": 2048}), "--context-length", "2048"))
	fleet.Agent("d", nil, sglangCommand(t, startSGLang(t, engine.Decode, recorded{})))
	expectVerdict(t, fleet, plan.Doubtful, "context_length")
}
