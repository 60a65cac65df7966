package registry

import (
	"cmp"
	"context"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// OpenOn opens a replica on an etcd that the test also reaches, and closes itself.
func OpenOn(ctx context.Context, conn *etcd.Conn, opts Options) (*Registry, error) {
	borrowed := *conn
	borrowed.Close = func() {}
	opts.Settle = cmp.Or(opts.Settle, NoSettle)
	return open(ctx, &borrowed, opts.WithDefaults())
}

func TestWaitersWakeOnlyForTheirOwnTopic(t *testing.T) {
	w := newWaiters(3)
	var groups []*waitGroup
	for _, on := range []topic{{"ns", "p", ""}, {"ns", "", "id"}, {"ns", "q", ""}, {"other", "p", ""}} {
		g, err := w.join(on)
		testkit.Check(t, err)
		groups = append(groups, g)
	}
	if _, err := w.join(topic{"ns", "p", ""}); engine.CodeOf(err) != engine.CodeRateLimited {
		t.Errorf("one over the limit got %v", err)
	}
	b := bootIn("ns", "p", engine.Ready)
	b.KnownEngineIDs = []string{"id"}
	w.onChange(&view.Change{Touched: []*view.Boot{b}})
	<-groups[0].changed
	<-groups[1].changed
	if len(w.groups) != 2 {
		t.Errorf("%d topics still wait", len(w.groups))
	}
	w.onChange(&view.Change{Relisted: true})
	for _, g := range groups {
		<-g.changed
		w.leave(g)
	}
	if w.size() != 0 || len(w.counts) != 0 {
		t.Errorf("left behind: %v", w.counts)
	}
}

func TestWhatTheReaperDoesWithADownEngine(t *testing.T) {
	r := reaper{opts: &Options{Retention: time.Hour, MaxEngines: 10, MaxViewBytes: 1000}}
	for name, c := range map[string]struct {
		downFor                  time.Duration
		down                     int
		viewBytes                int64
		sticky, dated, unsettled bool
		want                     string
	}{
		"just expired":        {want: "date"},
		"already dated":       {downFor: 30 * time.Minute, dated: true},
		"past retention":      {downFor: 2 * time.Hour, want: "forget"},
		"sticky drain":        {downFor: 2 * time.Hour, dated: true, sticky: true},
		"unsettled":           {downFor: 2 * time.Hour, unsettled: true},
		"too many down names": {downFor: 30 * time.Minute, down: 11, want: "forget"},
		"a crowded view":      {downFor: 30 * time.Minute, viewBytes: 700, want: "forget"},
	} {
		b := bootIn("ns", "p", engine.Down)
		b.DownAt, b.Record = time.Now().Add(-c.downFor), &store.Record{Drain: &store.Drain{Drain: engine.Drain{Sticky: c.sticky}}}
		if c.dated {
			b.Record.Boot.EndedAt = b.DownAt
		}
		state := &view.EtcdState{Health: &view.Health{}, ViewBytes: c.viewBytes}
		if c.unsettled {
			state.Health.UnsettledReason = "a test"
		}
		var got string
		switch change, _ := r.reapChange(state, &view.Entry{
			Boot: b, Space: &view.Namespace{ViewBytes: c.viewBytes, States: map[engine.State]int{engine.Down: c.down}},
		}); {
		case change == nil:
		case change.Forget:
			got = "forget"
		case change.Record.Boot.EndedAt.Equal(b.DownAt):
			got = "date"
		}
		if got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestAReplicaThatJoinsASettledRegistryIsToldSo(t *testing.T) {
	t.Parallel()
	conn, err := etcd.Embed(t.Context(), etcd.EmbedOptions{Dir: t.TempDir()})
	testkit.Check(t, err)
	defer conn.Close()
	for replicas, settle := range []time.Duration{0, time.Hour} {
		r, err := OpenOn(t.Context(), conn, Options{Settle: settle})
		testkit.Check(t, err)
		defer r.Close()
		testkit.Eventually(t, "the replica is present and settled", func() bool {
			s := r.Status(t.Context(), Cached)
			return s.Settled && s.Replicas == replicas+1
		})
	}
}

func TestNoNewcomerIsToldSoWhileALapseIsInDoubt(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	conn, err := etcd.Embed(ctx, etcd.EmbedOptions{Dir: t.TempDir()})
	testkit.Check(t, err)
	defer conn.Close()
	r, err := OpenOn(ctx, conn, Options{})
	testkit.Check(t, err)
	defer r.Close()
	// These two keys stand in for replicas that never say what they know of a lapse.
	const silent, newcomer = 1, 2
	join := func(id lease.ID) {
		_, err := r.store.Leases.Grant(ctx, id, engine.MaxTTL)
		testkit.Check(t, err)
		testkit.Check(t, r.store.PutPresence(ctx, id, store.Presence{}))
	}
	await := func(what string, holds func(s *view.EtcdState, own store.Presence) bool) {
		testkit.Eventually(t, what, func() (ok bool) {
			r.view.Read(func(s *view.EtcdState) {
				for id, p := range s.Replicas {
					ok = ok || id != silent && id != newcomer && holds(s, p)
				}
			})
			return ok
		})
	}
	join(silent)
	reg := &engine.Registration{
		BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: engine.MinTTL,
		Spec: engine.Spec{Role: engine.Prefill, Model: engine.Model{Name: "m"}},
	}
	testkit.Check(t, reg.Normalize(engine.Limits{}))
	_, _, err = r.Register(ctx, "default", "p", reg, Caller{})
	testkit.Check(t, err)
	var registered int64
	r.view.Read(func(s *view.EtcdState) { registered = s.Revision })
	await("the replica has judged the lapse", func(_ *view.EtcdState, own store.Presence) bool { return own.Seen > registered })
	join(newcomer)
	await("the lapse is shown", func(s *view.EtcdState, own store.Presence) bool {
		if own.State == store.PresenceSettled {
			t.Error("the replica says that the registry is settled")
		}
		return !s.Lapsing()
	})
}

func TestTheDefaultBudgetsFitTheMemory(t *testing.T) {
	for limit, want := range map[int64]int64{512 << 20: 256 << 20, 2 << 30: 1 << 30, 64 << 30: 3328 << 20} {
		o := Options{}.withBudgets(limit)
		if sum := o.MaxViewBytes + o.MaxInFlightBytes + o.CacheBytes; sum > want || sum < want-3<<20 {
			t.Errorf("under a limit of %d, the budgets add up to %d", limit, sum)
		}
	}
	if o := (Options{CacheBytes: 1 << 40}).withBudgets(1 << 30); o.CacheBytes != 1<<40 {
		t.Errorf("a given budget became %d", o.CacheBytes)
	}
}

func TestARegistryWithNoOptionsStartsUnsettled(t *testing.T) {
	t.Parallel()
	r, err := Open(t.Context(), Options{DataDir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	if r.Status(t.Context(), Cached).Settled || r.opts.Settle != 15*time.Second {
		t.Errorf("it is settled, or settles in %v", r.opts.Settle)
	}
}
