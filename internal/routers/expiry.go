package routers

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// keeper decides about the fed workers for which the registry cannot vouch: those whose
// leases have lapsed, and all of them while it is away or unsettled. It asks the workers.
// Only observe may be called concurrently. A nil keeper keeps and probes nothing.
type keeper struct {
	prober *prober
	lister *lister
	log    *slog.Logger
	// fed has the workers of the last step, by canonical endpoint.
	fed map[string]*fedWorker
	// dead has the workers that died with the registry away. The table still calls them ready.
	dead map[string]Boots

	mu sync.Mutex
	// objections has, by name, the reports since the last step that no lapse explains. The
	// table alone would not show that an engine was unready just before it expired.
	objections map[string]engine.Summary
}

type fedWorker struct {
	Target
	// probe is nil while a settled registry says that the worker is ready.
	probe *probe
	// lapsedAt is zero unless the worker is kept although the table does not have it ready.
	lapsedAt time.Time
}

func newKeeper(c *client.Client, o *ProbeOptions, log *slog.Logger, wake func()) *keeper {
	if o == nil {
		return nil
	}
	return &keeper{
		prober: newProber(*o, wake), lister: &lister{client: c, interval: o.Interval, wake: wake}, log: log,
		fed: map[string]*fedWorker{}, dead: map[string]Boots{}, objections: map[string]engine.Summary{},
	}
}

// wait returns when the probes and lists are over, which end with the ctx of amend.
func (k *keeper) wait() {
	if k != nil {
		k.prober.running.Wait()
		k.lister.running.Wait()
	}
}

// observe hears of each change of the table.
func (k *keeper) observe(s engine.Summary) {
	if k == nil {
		return
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if s.State == engine.Ready {
		delete(k.objections, s.Name)
	} else if objection(&s) != "" {
		k.objections[s.Name] = s
	}
}

// takeObjections comes before a step reads the table, so that the table is never the older of the two.
func (k *keeper) takeObjections() []engine.Summary {
	if k == nil {
		return nil
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	defer clear(k.objections)
	return slices.Collect(maps.Values(k.objections))
}

// remember notes what the router is given. No other worker is ever kept or probed.
func (k *keeper) remember(targets []Target) {
	if k == nil {
		return
	}
	fed := make(map[string]*fedWorker, len(targets))
	for _, t := range targets {
		key := engine.CanonicalEndpoint(t.URL)
		if w := k.fed[key]; w != nil && w.Boots.same(t.Boots) {
			w.Target, fed[key] = t, w
			delete(k.fed, key)
		} else {
			fed[key] = &fedWorker{Target: t}
		}
	}
	for _, w := range k.fed {
		w.stopProbe()
	}
	k.fed = fed
}

// kept counts the fed workers whose leases have lapsed.
func (k *keeper) kept() (n int) {
	if k == nil {
		return 0
	}
	for _, w := range k.fed {
		if !w.lapsedAt.IsZero() {
			n++
		}
	}
	return n
}

// amend adds to wanted the workers whose leases have lapsed and that still answer, and takes
// out those that died with the registry away. reported has the table's engines and the objections.
func (k *keeper) amend(ctx context.Context, wanted map[string]Target, reported []engine.Summary, settled bool) (problems []error) {
	if k == nil {
		return nil
	}
	fromTable := sync.OnceValue(func() *reports { return indexReports(reported, settled) })
	for key, w := range k.fed {
		now, ready := wanted[key]
		switch {
		case !ready || lacksEngines(now, w.Target):
			if why := k.keepLapsed(ctx, w, fromTable()); why != "" {
				k.log.Info("a worker is not kept on probes", "url", w.URL, "cause", why)
				w.stopProbe()
				delete(k.fed, key)
				continue
			}
			wanted[key] = w.Target
			problems = append(problems, fmt.Errorf("the leases behind %s have lapsed, so it stays only while it answers probes: can its agent reach the registry?", w.URL))
		case settled:
			w.lapsedAt = time.Time{}
			w.stopProbe()
		default:
			w.lapsedAt = time.Time{}
			k.startProbe(ctx, w)
		}
	}
	k.findDead()
	for key, boots := range k.dead {
		if !settled && wanted[key].Boots.same(boots) {
			delete(wanted, key)
		} else {
			delete(k.dead, key)
		}
	}
	if err := k.lister.follow(ctx, k.kept() > 0); err != nil {
		problems = append(problems, err)
	}
	return problems
}

// lacksEngines reports whether now is only some of the DP engines that were fed.
func lacksEngines(now, fed Target) bool {
	return len(now.Boots) < len(fed.Boots) && !slices.ContainsFunc(now.Boots, func(b Boot) bool { return !fed.Boots.includes(b.Name, b.ID) })
}

func (bs Boots) includes(name, id string) bool {
	return slices.ContainsFunc(bs, func(b Boot) bool { return b.Name == name && b.ID == id })
}

// keepLapsed says why a worker that the table does not have ready must go, or "" if it stays.
func (k *keeper) keepLapsed(ctx context.Context, w *fedWorker, fromTable *reports) (why string) {
	if why := fromTable.against(w.Target); why != "" {
		return why
	}
	if w.lapsedAt.IsZero() {
		w.lapsedAt = time.Now()
	}
	if listed := k.lister.since(w.lapsedAt); listed != nil {
		if why := listed.against(w.Target); why != "" {
			return why
		}
		w.Target = listed.complete(w.Target)
	}
	k.startProbe(ctx, w)
	if result := w.probe.latest(); result.failed() {
		return result.err.Error()
	}
	return ""
}

// findDead looks at the workers that were ready when the registry last spoke. Nothing but the
// probes speaks against them, so it makes sure that the fault is not the feed's own: a feed that
// is cut off from everything, or may not dial the engines, must not empty the router.
func (k *keeper) findDead() {
	someAnswer, failed := false, map[string]error{}
	for key, w := range k.fed {
		if w.probe == nil {
			continue
		}
		result := w.probe.latest()
		someAnswer = someAnswer || result.answering()
		if w.lapsedAt.IsZero() && result.failed() && (result.everAnswered || result.refused()) {
			failed[key] = result.err
		}
	}
	if !someAnswer {
		return
	}
	for key, err := range failed {
		k.log.Warn("a worker has stopped answering while the registry is away or unsettled", "url", k.fed[key].URL, "error", err)
		k.dead[key] = k.fed[key].Boots
	}
}

func (k *keeper) startProbe(ctx context.Context, w *fedWorker) {
	if w.probe == nil {
		w.probe = k.prober.start(ctx, w.Target)
	}
}

func (w *fedWorker) stopProbe() {
	if w.probe != nil {
		w.probe.stop()
		w.probe = nil
	}
}
