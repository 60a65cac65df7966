package feed

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
)

const (
	tick        = 500 * time.Millisecond
	switchAfter = 5 * time.Second
	slots       = 10
)

var owner = feed.Owner{Name: "default"}

// boot is the truth about one life of an engine.
type boot struct {
	// registered is replaced, never changed, as tables share it.
	registered *engine.Summary
	// closedToFeed and closedToRouter last for the whole boot. A boot is sick while it answers 503, and dead for good.
	closedToFeed, closedToRouter, sick, dead bool
	// flaps turns it unready and ready again, every few seconds.
	flaps bool
	// blocked says how its transfers fail, until it is mended.
	blocked blockage
}

func (b *boot) answers() bool { return !b.closedToFeed && !b.sick && !b.dead }

func (b *boot) set(state engine.State, reason string) {
	next := *b.registered
	next.State, next.Reason = state, reason
	b.registered = &next
}

// world is one seeded run.
type world struct {
	random *rand.Rand
	now    time.Time
	config feed.Config
	kind   string
	// plain fleets have only revisions that are given, and one TP size, so that their pools are beyond dispute.
	plain bool

	current map[string]*boot
	// boots has every boot there has been, by id.
	boots  map[string]*boot
	router *router
	// registryAway freezes the feed's table.
	registryAway bool
	// probeFault is what happens to every real request of the feed's, for the whole run.
	probeFault probeFault

	// The rest is the feed's.
	feedDownUntil time.Time
	table         feed.Table
	probes        map[string]feed.Probe
	requests      map[string]*request
	memory        feed.Memory
	last          feed.Decision

	checker
	trace []string
}

func newWorld(seed uint64) *world {
	random := rand.New(rand.NewPCG(seed, 0))
	w := &world{random: random, now: time.Unix(1e9, 0), current: map[string]*boot{}, boots: map[string]*boot{}, plain: random.IntN(2) == 0}
	w.kind = pick(random, slices.Sorted(maps.Keys(routerKinds))...)
	w.config = feed.Config{
		Owner: owner, SwitchAfter: switchAfter, Dials: random.IntN(6) > 0, Pairing: pick(random, feed.Hold, feed.Hold, feed.Label),
	}
	w.config.Verify, w.probeFault = random.IntN(5) > 0, pick(random, sound, sound, sound, sound, refusedByAll, failsForAll, silentForAll, slowForAll)
	w.router = &router{Traits: routerKinds[w.kind], random: random, faulty: true, changed: w.checkRouter}
	w.router.reaches = func(worker feed.Worker) bool { return !w.bootOf(worker).closedToRouter }
	w.router.restart()
	w.seen, w.waitingSince, w.evidenceOn = map[string]*engine.Summary{}, map[string]time.Time{}, map[string]*evidence{}
	return w
}

func pick[T any](random *rand.Rand, values ...T) T { return values[random.IntN(len(values))] }

func (w *world) bootOf(worker feed.Worker) *boot { return w.boots[worker.Boots[0].ID] }

func (w *world) log(format string, args ...any) {
	w.trace = append(w.trace, w.now.Format("04:05.0 ")+fmt.Sprintf(format, args...))
}

func (w *world) start(name string, spec engine.Spec) *boot {
	if old := w.current[name]; old != nil {
		old.dead = true
	}
	spec.Endpoint = "http://" + name
	generation := int64(len(w.boots) + 1)
	b := &boot{registered: &engine.Summary{
		Name: name, BootID: fmt.Sprint("b", generation), Generation: generation, State: engine.Ready, Spec: spec,
	}}
	w.current[name], w.boots[b.registered.BootID] = b, b
	return b
}

func (w *world) randomSpec() engine.Spec {
	spec := engine.Spec{Role: pick(w.random, engine.Prefill, engine.Decode), Workerless: true}
	spec.Model = engine.Model{Name: "chat", Revision: pick(w.random, "A", "B")}
	// TP sizes make pairing intransitive: 2 pairs with 4 and 6, and 3 only with 6. So do engines without a revision.
	if !w.plain {
		spec.Model.Revision, spec.Parallel.TP = pick(w.random, "A", "A", "B", ""), pick(w.random, 2, 2, 3, 4, 6)
	}
	return spec
}

// events are what can happen. Each gets a name, and the boot that has it, if it is running.
var events = []struct {
	name   string
	weight int
	// anyBoot says that the event needs no running boot.
	anyBoot bool
	do      func(w *world, name string, b *boot)
}{
	{"starts", 12, true, func(w *world, name string, _ *boot) { w.start(name, w.randomSpec()) }},
	{"starts as a stray of another model", 4, true, func(w *world, name string, _ *boot) {
		spec := w.randomSpec()
		spec.Model = engine.Model{Name: "small", Revision: "A"}
		w.start(name, spec)
	}},
	{"has its spec copied to an endpoint where nothing listens", 2, false, func(w *world, _ string, b *boot) {
		copied := w.start(fmt.Sprint("e", w.random.IntN(slots)), b.registered.Spec)
		copied.closedToFeed, copied.closedToRouter = true, true
	}},
	{"starts, and only one of the feed and the router reaches it", 2, true, func(w *world, name string, _ *boot) {
		b := w.start(name, w.randomSpec())
		*pick(w.random, &b.closedToFeed, &b.closedToRouter) = true
	}},
	{"starts, and cannot transfer", 4, true, func(w *world, name string, _ *boot) {
		w.start(name, w.randomSpec()).blocked = pick(w.random, rejects, drops)
	}},
	{"crashes", 4, false, func(_ *world, _ string, b *boot) {
		b.dead = true
		b.set(engine.Down, engine.ReasonCrashed)
	}},
	{"dies with its agent", 1, false, func(_ *world, _ string, b *boot) {
		b.dead = true
		b.set(engine.Down, engine.ReasonExpired)
	}},
	{"lets its leases lapse", 2, false, func(_ *world, _ string, b *boot) { b.set(engine.Down, engine.ReasonExpired) }},
	{"loses one node's lease", 1, false, func(_ *world, _ string, b *boot) { b.set(engine.Incomplete, "") }},
	{"is drained", 3, false, func(_ *world, _ string, b *boot) { b.set(engine.Draining, "") }},
	{"answers 503", 3, false, func(_ *world, _ string, b *boot) { b.sick = true }},
	{"flaps", 1, false, func(_ *world, _ string, b *boot) { b.flaps = true }},
	{"is well again", 8, false, func(_ *world, _ string, b *boot) { b.recover() }},
	{"sees the registry go away", 1, true, func(w *world, _ string, _ *boot) { w.registryAway = true }},
	{"sees the registry return", 4, true, func(w *world, _ string, _ *boot) { w.registryAway = false }},
	{"sees the router restart", 1, true, func(w *world, _ string, _ *boot) { w.router.restart() }},
	// No router lists its queued jobs, so a feed that came back sooner could not know of them.
	{"sees the feed restart", 1, true, func(w *world, _ string, _ *boot) {
		w.feedDownUntil, w.table, w.probes, w.memory, w.last = w.now.Add(slowestJob), feed.Table{}, nil, feed.Memory{}, feed.Decision{}
		w.requests, w.waitingSince, w.evidenceOn = nil, map[string]time.Time{}, map[string]*evidence{}
	}},
}

func (b *boot) recover() {
	b.sick, b.flaps, b.blocked = false, false, open
	b.set(engine.Ready, "")
}

func (w *world) randomEvent() {
	total := 0
	for _, e := range events {
		total += e.weight
	}
	n, name := w.random.IntN(total), fmt.Sprint("e", w.random.IntN(slots))
	for _, e := range events {
		n -= e.weight
		if n >= 0 {
			continue
		}
		if b := w.current[name]; e.anyBoot || b != nil && !b.dead {
			e.do(w, name, b)
			w.log("%s %s %s", name, e.name, describe(w.current[name]))
		}
		return
	}
}

func describe(b *boot) string {
	if b == nil {
		return ""
	}
	s := b.registered
	return fmt.Sprintf("(%s: %s %s@%s tp%d)", s.BootID, s.Role, s.Model.Name, s.Model.Revision, s.Parallel.TP)
}

// advance lets one tick pass, in which the router works and the feed takes a step.
func (w *world) advance() {
	w.now = w.now.Add(tick)
	for _, b := range w.current {
		if b.flaps && !b.dead && w.now.UnixMilli()%2000 == 0 {
			b.set(map[bool]engine.State{true: engine.Unready, false: engine.Ready}[b.registered.State == engine.Ready], "")
		}
	}
	w.router.work(w.now)
	if w.now.Before(w.feedDownUntil) {
		return
	}
	w.readTable()
	w.runProbes()
	in := feed.Input{Config: w.config, Table: w.table, Router: w.router.list(w.now), Probes: w.probes, Results: w.runRequests(), Now: w.now}
	w.last, w.memory = w.decideChecked(in)
	w.logChanges(w.last.Changes)
	w.checkVerify(in, w.last)
	w.checkDecision(in, w.last)
	if misused := w.router.apply(w.last.Changes, w.now); misused != nil {
		w.breach(misuse, "changes that the router cannot take, for %v", misused)
	}
}

func (w *world) logChanges(c feed.Changes) {
	for _, r := range c.Remove {
		w.log("  remove %s: %s", r.Boots, r.Cause)
	}
	for _, worker := range slices.Concat(c.Add, c.Relabel) {
		w.log("  add or relabel %s %s", worker.Boots, worker.Pool)
	}
	for _, h := range c.HandOvers {
		w.log("  hand over from %s and %d more, to %s and %d more", h.From[0].Boots, len(h.From)-1, h.To[0].Boots, len(h.To)-1)
	}
}

// readTable lists the down engines when the real source would.
func (w *world) readTable() {
	listsDown := w.last.ListDown || !w.table.Settled
	if w.registryAway {
		w.table = feed.Table{Engines: w.table.Engines}
		return
	}
	w.table = feed.Table{Settled: true}
	for _, name := range slices.Sorted(maps.Keys(w.current)) {
		if s := w.current[name].registered; s.State != engine.Down {
			w.table.Engines, w.seen[name] = append(w.table.Engines, s), s
		} else if listsDown || s.EndedForGood() {
			w.table.Reports = append(w.table.Reports, s)
		}
	}
}

var errNoAnswer = errors.New("no answer")

func (w *world) runProbes() {
	results := map[string]feed.Probe{}
	for _, worker := range w.last.Probe {
		p := w.probes[worker.Key()]
		if p.BootID != worker.Boots[0].ID {
			p = feed.Probe{BootID: worker.Boots[0].ID}
		}
		results[worker.Key()] = p.With(errNoAnswer)
		if w.bootOf(worker).answers() {
			results[worker.Key()] = p.With(nil)
		}
	}
	w.probes = results
}

// calm ends every fault that can end, and waits for the longest of the feed's timers but the one for retrying a switch.
func (w *world) calm() {
	w.log("all is calm")
	w.registryAway, w.router.faulty = false, false
	for _, b := range w.current {
		if !b.dead {
			b.recover()
		}
	}
	for range (hangFor + 2*time.Minute) / tick {
		w.advance()
	}
}
