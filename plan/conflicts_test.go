package plan_test

import (
	"fmt"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

func TestAPeerWithTheEnginesOwnIDIsRefusedWhereUpstreamAsserts(t *testing.T) {
	for connector, refused := range map[string]bool{
		"ascend": true, "ascend-layerwise": true, "ascend-hybrid": true, "nixl": true, "nixl-push": true, "mooncake": false,
	} {
		p, c := summaries(connector+" role=both", "", "")
		if !plan.Between(p, c).Compatible || !plan.Between(p, p).Compatible {
			t.Errorf("%s: refused with two ids, or as its own peer", connector)
		}
		p.Replicas = c.Replicas
		if got := plan.Between(p, c); got.Compatible == refused || refused && got.Reasons[0].Code != plan.EngineIDConflict {
			t.Errorf("%s: got %+v", connector, got)
		}
	}
}

func TestConflictsAreWhatTwoLiveEnginesBothClaim(t *testing.T) {
	type s = *engine.Summary
	for name, test := range map[string]struct {
		change func(a, b s)
		want   string
	}{
		"nothing":               {func(_, _ s) {}, "[]"},
		"an engine id":          {func(a, b s) { b.Replicas[1].EngineID = a.Replicas[0].EngineID }, "[a, b each claim the engine id a_dp0]"},
		"one's own id twice":    {func(a, _ s) { a.Replicas[1].EngineID = a.Replicas[0].EngineID }, "[]"},
		"no ids":                {func(a, b s) { a.Replicas[0].EngineID, b.Replicas[0].EngineID = "", "" }, "[]"},
		"a bootstrap server":    {func(_, b s) { b.Bootstrap.Host = "A.example." }, "[a, b each claim the bootstrap a.example:8998]"},
		"a decode's bootstrap":  {func(a, b s) { b.Bootstrap, b.Role = a.Bootstrap, engine.Decode }, "[]"},
		"parts of one server":   {func(a, b s) { b.Bootstrap, b.Parallel.DPOffset = a.Bootstrap, 2 }, "[]"},
		"a port of a worker":    {func(_, b s) { b.Replicas[0].Host = "::ffff:192.0.2.10" }, "[a, b each claim the worker address 192.0.2.10:5600]"},
		"a down engine's claim": {func(a, b s) { b.Replicas, b.State = a.Replicas, engine.Down }, "[]"},
	} {
		a, b := summary("a", spec("role=prefill dp=2")), summary("b", spec("role=prefill dp=2"))
		b.Replicas[0].Host, b.Replicas[1].Host = "b.example", "b.example"
		test.change(a, b)
		if got := fmt.Sprint(plan.Conflicts([]s{b, a})); got != test.want {
			t.Errorf("%s: got %s, want %s", name, got, test.want)
		}
	}
}
