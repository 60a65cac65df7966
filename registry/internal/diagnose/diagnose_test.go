package diagnose

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

var now = time.Date(2026, 1, 31, 3, 0, 0, 0, time.UTC)

type change = func(*view.Boot)

func boot(name string, changes ...change) *view.Boot {
	role := map[byte]engine.Role{'p': engine.Prefill, 'd': engine.Decode}[name[0]]
	b := &view.Boot{Record: new(store.Record), Summary: engine.Summary{Name: name, State: engine.Ready, StartedAt: now, Spec: engine.Spec{
		Role: role, Connector: engine.Generic, Model: engine.Model{Name: "m"}, KV: engine.KV{DType: "bfloat16"},
		Parallel: engine.Parallel{}.WithDefaults(),
	}}}
	for _, apply := range changes {
		apply(b)
	}
	return b
}

func in(state engine.State, reason string, minutes time.Duration) change {
	return func(b *view.Boot) {
		b.Summary.State, b.Summary.Reason, b.Summary.StartedAt = state, reason, now.Add(-minutes*time.Minute)
		if state == engine.Down {
			b.DownAt = b.Summary.StartedAt
		}
	}
}

func after(reason string, minutes ...time.Duration) change {
	return func(b *view.Boot) {
		for _, ago := range minutes {
			b.Record.Past = append(b.Record.Past, engine.Boot{Reason: reason, EndedAt: now.Add(-ago * time.Minute)})
		}
	}
}

func drained(b *view.Boot) { b.Summary.Drain = &engine.Drain{At: now} }
func fp8(b *view.Boot)     { b.Summary.KV.DType = "fp8" }
func sameID(b *view.Boot)  { b.Summary.Replicas = []engine.Replica{{EngineID: "one"}} }

func cannotReach(peers ...string) change {
	return func(b *view.Boot) {
		for _, name := range peers {
			b.Unreachable = append(b.Unreachable, engine.Unreachable{Name: name})
		}
	}
}

func restarted(b *view.Boot) { b.Summary.BootID = "next" }

func listed(t *testing.T, findings []engine.Finding) string {
	var lines []string
	for _, f := range findings {
		if !slices.Contains(Kinds(), Kind{f.Code, f.Severity}) || f.Advice == "" {
			t.Errorf("the metric lacks this kind, or it has no advice: %+v", f)
		}
		lines = append(lines, fmt.Sprint(f.Severity, " ", f.Code, f.Engines))
	}
	return strings.Join(lines, ", ")
}

func TestFindings(t *testing.T) {
	serving := func(more ...*view.Boot) []*view.Boot { return append(more, boot("p"), boot("d")) }
	for name, tc := range map[string]struct {
		boots []*view.Boot
		want  string
	}{
		"a healthy pair": {serving(), ""},
		"a prefill that no decoder reaches": {
			[]*view.Boot{boot("p"), boot("p1"), boot("d", cannotReach("p1")), boot("d1", cannotReach("p1"))}, "warning peer_unreachable[d d1 p1]",
		},
		"a decoder that reaches no prefill": {serving(boot("p1"), boot("d1", cannotReach("p", "p1"))), "warning peer_unreachable[d1 p p1]"},
		"a fabric that is down": {
			[]*view.Boot{boot("p", cannotReach("d1")), boot("d", cannotReach("p")), boot("d1")},
			"critical peer_unreachable[d p], critical peer_unreachable[d1 p]",
		},
		"unreachable peers that have restarted, are drained or are unknown": {
			serving(boot("p1", restarted), boot("p2", in(engine.Draining, "", 0), drained), boot("d1", cannotReach("p1", "p2", "p3"))), "",
		},
		"stopped on purpose": {
			serving(boot("p1", in(engine.Down, "stopped", 0)), boot("p2", in(engine.Down, "crashed", 0), drained)), "",
		},
		"deaths by age": {
			serving(boot("p1", in(engine.Down, "crashed", 16)), boot("p2", in(engine.Down, "expired", 9)),
				boot("p3", in(engine.Down, "crashed", 1))),
			"warning engine_down[p3], warning engine_down[p2], info engine_down[p1]",
		},
		"a start": {
			serving(boot("p1", in(engine.Incomplete, "starting", 14)), boot("p2", in(engine.Unready, "starting", 16))),
			"warning stuck_starting[p2]",
		},
		"ranks and health": {
			serving(boot("p1", in(engine.Incomplete, "", 0)), boot("p2", in(engine.Unready, "", 0))),
			"warning missing_ranks[p1], warning unready[p2]",
		},
		"a crash loop": {serving(boot("p1", after("crashed", 2, 20, 50))), "warning crash_loop[p1]"},
		"no crash loop": {
			serving(boot("p1", after("crashed", 2, 20, 61)), boot("p2", after("crashed", 16, 17, 18)),
				boot("p3", after("stopped", 1, 2, 3))),
			"",
		},
		"claims": {
			serving(boot("p1", sameID), boot("p2", sameID), boot("p3", in(engine.Unready, "endpoint_taken", 0))),
			"warning conflict[p1 p2], warning conflict[p3]",
		},
		"odd ones out": {serving(boot("p0"), boot("d0"), boot("d1", fp8), boot("d2", fp8)), "warning unpaired[d1 d2]"},
		"sides that mismatch": {
			[]*view.Boot{boot("p"), boot("d", fp8)}, "critical model_cannot_serve[d p], warning unpaired[d], warning unpaired[p]",
		},
		"all died long ago": {
			[]*view.Boot{boot("p", in(engine.Down, "stopped", 300)), boot("d", in(engine.Down, "expired", 200))},
			"critical model_cannot_serve[d], info engine_down[d]",
		},
		"scaled to zero": {
			[]*view.Boot{boot("p", in(engine.Down, "stopped", 100)), boot("d", in(engine.Down, "expired", 200))}, "info engine_down[d]",
		},
		"an unknown dtype": {serving(boot("d1", func(b *view.Boot) { b.Summary.KV.DType = "" })), "info unchecked_pairs[d d1 p]"},
		"a warning": {
			serving(boot("d1", func(b *view.Boot) { b.Summary.Warnings = []string{"slow"} })), "info engine_warning[d1]",
		},
	} {
		for range 2 {
			var engines []*engine.Summary
			for _, b := range tc.boots {
				engines = append(engines, &b.Summary)
			}
			if got := listed(t, Namespace(tc.boots, plan.NewPools(engines), nil, nil, now).Findings); got != tc.want {
				t.Errorf("%s: got %q, want %q", name, got, tc.want)
			}
			slices.Reverse(tc.boots)
		}
	}
}

func TestALostReplicaStaysAWarningWhileOnlyOneIsLeft(t *testing.T) {
	lost := func(minutes time.Duration) store.Replica {
		return store.Replica{LostAt: now.Add(-minutes * time.Minute)}
	}
	for want, roster := range map[string][]store.Replica{
		"": {{}}, "warning replica_lost[]": {{}, lost(600)}, "info replica_lost[], warning replica_lost[]": {{}, {}, lost(16), lost(14)},
	} {
		if got := listed(t, LostReplicas(roster, now)); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestFindingsOfTheReplica(t *testing.T) {
	for usage, want := range map[admission.StoreUsage]string{
		{}: "", {Quota: 1600, InUse: 1199}: "", {Quota: 1600, InUse: 1200}: "warning store_filling[]",
		{Quota: 1600, InUse: 600, Live: 599}: "", {Quota: 1600, InUse: 600, Live: 600}: "warning store_filling[]",
		{Quota: 1600, InUse: 100, File: 1439}: "", {Quota: 1600, InUse: 100, File: 1440}: "warning store_filling[]",
		{Quota: 1600, InUse: 1500}:    "critical store_filling[]",
		{OnDisk: true, Disk: lowDisk}: "", {OnDisk: true, Disk: 1}: "warning store_filling[]",
		{OnDisk: true, Disk: -1}: "critical store_filling[]",
	} {
		if got := listed(t, Replica(usage, 0)); got != want {
			t.Errorf("%+v: got %q, want %q", usage, got, want)
		}
	}
	if got := listed(t, Replica(admission.StoreUsage{}, time.Second)); got != "warning etcd_unreachable[]" {
		t.Errorf("without etcd: got %q", got)
	}
}
