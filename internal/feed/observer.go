package feed

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// observer makes a feed's report from its steps. It does no I/O, and reads no clock.
type observer struct {
	// identity is the part of every report that never changes.
	identity engine.FeedReport
	// secrets are the keys that a router may echo in an error.
	secrets []string

	last engine.FeedReport
	// pending has since when the router has not done what the feed wants.
	pending map[pendingChange]time.Time
	// faults are the last step's, before any was omitted.
	faults     map[faultKey]engine.FeedEngine
	problemsAt time.Time
	// checksHealth is set once the router has shown that it fills in Listed.Healthy.
	checksHealth bool
	switches     switchDetector
}

type pendingChange struct {
	key, bootID string
	removal     bool
}

type faultKey struct{ name, bootID string }

// unreadable returns the last report, with the reason why there is no newer one.
func (o *observer) unreadable(reason string) engine.FeedReport {
	r := o.last
	if r.Kind == "" {
		r = o.identity
	}
	r.Error, o.pending = o.text(reason), nil
	return r
}

// step returns the report after a decision. problems are what the router made of it.
func (o *observer) step(in Input, d Decision, memory Memory, problems []error) engine.FeedReport {
	r := o.identity
	if in.Router.MixesModels {
		r.MixesModels, r.WantedModel = true, engine.FeedText(wantedModel(in, d, memory))
	}
	census := o.count(in)
	faults := slices.Concat(o.followChanges(in, d, census), exclusions(in, d, census))
	r.Models = census.models()
	r.Engines, r.Omitted = o.rank(faults, in.Now)
	r.Switch = o.switches.step(in, d, memory)

	// A change that the router refuses is tried again, and has no problem while it is under way.
	for _, err := range problems {
		if err != nil {
			r.Problems, o.problemsAt = append(r.Problems, o.text(err.Error())), in.Now
		}
	}
	slices.Sort(r.Problems)
	r.Problems = first(slices.Compact(r.Problems), engine.MaxFeedProblems)
	if len(r.Problems) == 0 && in.Now.Sub(o.problemsAt) < StuckAfter {
		r.Problems = o.last.Problems
	}
	o.last = r
	return r
}

// wantedModel is the one that the feed keeps the router to or, if others' workers have kept out all of its own, theirs.
func wantedModel(in Input, d Decision, memory Memory) string {
	model := cmp.Or(in.Filter.Model, memory.groups[groupKey{}].model)
	if i := slices.IndexFunc(d.LeftOut, func(e Exclusion) bool { return e.Kind == Held }); model == "" && d.Fed == 0 && i >= 0 {
		for _, e := range in.Table.Engines {
			if e.Name == d.LeftOut[i].Engine {
				return e.Model.Name
			}
		}
	}
	return model
}

func first[T any](items []T, most int) []T { return items[:min(len(items), most)] }

func (o *observer) text(s string) string {
	for _, secret := range o.secrets {
		if secret != "" {
			s = strings.ReplaceAll(s, secret, "[key]")
		}
	}
	return engine.FeedText(s)
}

// census is what a router holds.
type census struct {
	byModel map[string]*engine.RouterModel
	// serving and routed have the boot id of each worker that gets requests, or would if it were healthy, by key.
	serving, routed map[string]string
}

func (c census) of(model string) *engine.RouterModel {
	if c.byModel[model] == nil {
		c.byModel[model] = &engine.RouterModel{Model: engine.FeedText(model)}
	}
	return c.byModel[model]
}

func (o *observer) count(in Input) census {
	c := census{map[string]*engine.RouterModel{}, map[string]string{}, map[string]string{}}
	o.checksHealth = o.checksHealth || in.Router.BlamesBothSides ||
		slices.ContainsFunc(in.Router.Workers, func(w Listed) bool { return w.Healthy })
	var registered map[string]*engine.Summary
	for _, w := range in.Router.Workers {
		key := w.Key()
		if _, counted := c.serving[key]; counted || w.Phase != Routed { // A DP-aware router lists one worker several times.
			continue
		}
		c.routed[key] = w.Boots.firstID()
		if o.checksHealth && !w.Healthy {
			continue
		}
		c.serving[key] = w.Boots.firstID()
		name, model := w.Name(), w.Model
		if model == "" {
			if registered == nil {
				registered = byEndpoint(in.Table.Engines)
			}
			if e := registered[key]; e != nil {
				name, model = e.Name, e.Model.Name
			}
		}
		m := c.of(model)
		switch w.Role {
		case engine.Prefill:
			m.Prefill++
		case engine.Decode:
			m.Decode++
		default:
			m.Both++
		}
		if engine.CheckName("", name) == nil {
			m.Engines = append(m.Engines, name)
		}
	}
	return c
}

func byEndpoint(engines []*engine.Summary) map[string]*engine.Summary {
	index := map[string]*engine.Summary{}
	for _, e := range engines {
		if hasItsEndpoint(e) {
			index[engine.CanonicalEndpoint(e.Endpoint)] = e
		}
	}
	return index
}

func (c census) models() (models []engine.RouterModel) {
	names := first(slices.Sorted(maps.Keys(c.byModel)), engine.MaxFeedModels)
	for _, name := range names {
		m := *c.byModel[name]
		slices.Sort(m.Engines)
		m.Engines = first(m.Engines, engine.MaxFeedNames/len(names))
		models = append(models, m)
	}
	return models
}

// followChanges times each change from the step that first asks for it, through the router's failures, and returns those that are stuck.
func (o *observer) followChanges(in Input, d Decision, c census) (stuck []engine.FeedEngine) {
	before := o.pending
	o.pending = map[pendingChange]time.Time{}
	follow := func(w Worker, removal bool, reason string) {
		change := pendingChange{w.Key(), w.Boots.firstID(), removal}
		if _, followed := o.pending[change]; followed {
			return
		}
		since := cmp.Or(before[change], in.Now)
		o.pending[change] = since
		overdue := in.Now.Sub(since) >= StuckAfter
		if overdue {
			stuck = append(stuck, engine.FeedEngine{
				Name: w.Name(), BootID: change.bootID, Status: engine.FeedStuck, Reason: reason, Since: since,
			})
		}
		// A model whose additions are all stuck is listed too, with no worker.
		if !removal {
			m := c.of(w.Model)
			if !overdue {
				m.Adding++
			}
		}
	}
	const notAdded, notRemoved = "it has not added it", "it has not removed it"
	for _, w := range slices.Concat(d.Keep, d.Relabel, d.Add) {
		switch id := w.Boots.firstID(); {
		case c.serving[w.Key()] == id:
		case c.routed[w.Key()] == id:
			follow(w, false, "it takes it for unhealthy")
		default:
			follow(w, false, notAdded)
		}
	}
	for _, h := range d.HandOvers {
		for _, w := range h.To {
			follow(w, false, notAdded)
		}
	}
	for _, r := range d.Remove {
		follow(r.Worker, true, notRemoved)
	}
	for _, w := range in.Router.Workers {
		// After a failure the router's package lists the worker as Retired, until the next try.
		id := w.Boots.firstID()
		_, adding := before[pendingChange{w.Key(), id, false}]
		switch {
		case w.Phase == Leaving:
			follow(w.Worker, true, notRemoved)
		case w.Phase == Stuck || w.Phase == Retired && adding:
			follow(w.Worker, false, notAdded)
		}
	}
	return stuck
}

var feedStatuses = map[ExclusionKind]engine.FeedStatus{
	Held: engine.FeedHeld, Refused: engine.FeedRefused, Failed: engine.FeedFailed, Waiting: engine.FeedWaiting,
}

func exclusions(in Input, d Decision, c census) (faults []engine.FeedEngine) {
	if len(d.LeftOut)+len(d.Mismatched) == 0 {
		return nil
	}
	byName := map[string]*engine.Summary{}
	for _, e := range in.Table.Engines {
		byName[e.Name] = e
	}
	add := func(e Exclusion, status engine.FeedStatus) {
		fault := engine.FeedEngine{Name: e.Engine, Status: status, Against: e.Against, Leg: e.Leg, Reason: e.Reason}
		if s := byName[e.Engine]; s != nil {
			fault.BootID = s.BootID
		}
		faults = append(faults, fault)
	}
	for _, e := range d.LeftOut {
		// Someone else may have added an engine that the feed holds back.
		if _, routed := c.routed[engine.CanonicalEndpoint(e.URL)]; !routed || e.Kind != Held {
			add(e, feedStatuses[e.Kind])
		}
	}
	for _, e := range d.Mismatched {
		add(e, engine.FeedMismatched)
	}
	return faults
}

// rank dates the faults, and returns the gravest, with one for each boot.
func (o *observer) rank(faults []engine.FeedEngine, now time.Time) (kept []engine.FeedEngine, omitted int) {
	gravity := engine.FeedStatuses()
	slices.SortFunc(faults, func(a, b engine.FeedEngine) int {
		return cmp.Or(slices.Index(gravity, a.Status)-slices.Index(gravity, b.Status),
			cmp.Compare(a.Name, b.Name), cmp.Compare(a.BootID, b.BootID))
	})
	before := o.faults
	o.faults = map[faultKey]engine.FeedEngine{}
	for _, e := range faults {
		key := faultKey{e.Name, e.BootID}
		// A worker that is known only from the router has the name and the id that its labels say.
		_, idErr := engine.ParseUUID("", e.BootID)
		if _, seen := o.faults[key]; seen || engine.CheckName("", e.Name) != nil || e.BootID != "" && idErr != nil {
			continue
		}
		if was := before[key]; was.Status == e.Status {
			e.Since = was.Since
		}
		e.Since = cmp.Or(e.Since, now).UTC().Truncate(time.Millisecond)
		o.faults[key] = e
		if len(kept) < engine.MaxFeedFaults {
			e.Against, e.Reason = o.text(e.Against), o.text(e.Reason)
			kept = append(kept, e)
		}
	}
	return kept, len(o.faults) - len(kept)
}
