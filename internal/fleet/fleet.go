// Package fleet turns the events of a watch into a table of engines, by the rule in
// docs/reference/api.md: an unsettled registry is not believed where lost leases or
// lost data could explain what it reports. testdata/watch.json has the cases.
package fleet

import (
	"cmp"
	"maps"
	"reflect"
	"slices"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/kvregistry/kvregistry/engine"
)

const maxEndedBoots = 8192

// Event has the fields of client.Event.
type Event struct {
	Type    string
	Engines []engine.Summary
	Engine  engine.Summary
	Settled bool
}

// Fleet is what a client believes after the events so far. It does no I/O and takes no lock.
type Fleet struct {
	Settled bool
	// Live has the engines that are not down, by name.
	Live map[string]*engine.Summary
	// ended has each name's last ended boot, so that a lagging replica cannot bring it back.
	ended *simplelru.LRU[string, *engine.Summary]
	// deferred has the reports that wait until the registry settles. Nil stands for "absent".
	deferred map[string]*engine.Summary
	// changes collects the result of one Apply.
	changes []engine.Summary
}

// New returns an empty, unsettled fleet.
func New() *Fleet {
	ended, _ := simplelru.NewLRU[string, *engine.Summary](maxEndedBoots, nil) // It fails only for a size of 0.
	return &Fleet{Live: map[string]*engine.Summary{}, ended: ended, deferred: map[string]*engine.Summary{}}
}

// Apply returns the engines that the event changed. A boot's end comes before its successor.
func (f *Fleet) Apply(e Event) []engine.Summary {
	f.changes = nil
	switch e.Type {
	case engine.EventSnapshot:
		f.Settled = e.Settled
		clear(f.deferred)
		absent := maps.Clone(f.Live)
		for _, s := range e.Engines {
			delete(absent, s.Name)
			f.reconcile(s.Name, &s)
		}
		for _, name := range slices.Sorted(maps.Keys(absent)) {
			f.reconcile(name, nil)
		}
	case engine.EventBookmark:
		f.Settled = e.Settled
		if f.Settled {
			for _, name := range slices.Sorted(maps.Keys(f.deferred)) {
				f.reconcile(name, f.deferred[name])
			}
		}
	case engine.EventEngine, engine.EventDown:
		if e.Type == engine.EventEngine || !f.knowsSuccessor(&e.Engine) {
			f.reconcile(e.Engine.Name, &e.Engine)
		}
	}
	return f.changes
}

// Known returns the name's latest boot, live or ended, or nil.
func (f *Fleet) Known(name string) *engine.Summary {
	ended, _ := f.ended.Peek(name)
	return cmp.Or(f.Live[name], ended)
}

// knowsSuccessor reports whether a later boot has been reported, which the end of this one must not remove.
func (f *Fleet) knowsSuccessor(down *engine.Summary) bool {
	live := f.Live[down.Name]
	if live != nil && live.BootID == down.SupersededBy {
		return true
	}
	last := cmp.Or(f.deferred[down.Name], live)
	return last != nil && last.BootID != down.BootID && last.Generation > down.Generation
}

func (f *Fleet) reconcile(name string, reported *engine.Summary) {
	if known := f.Known(name); !f.Settled && known != nil && MayBeDataLoss(known, reported) {
		f.deferred[name] = reported
		return
	}
	delete(f.deferred, name)
	live := f.Live[name]
	if live != nil && (reported == nil || reported.State == engine.Down || reported.BootID != live.BootID) {
		end := EndOf(live, reported)
		f.changes = append(f.changes, end)
		delete(f.Live, name)
		f.ended.Add(name, &end)
	}
	switch {
	case reported == nil:
	case reported.State == engine.Down:
		f.ended.Add(name, reported)
	case !reflect.DeepEqual(live, reported):
		f.changes = append(f.changes, *reported)
		f.Live[name] = reported
		f.ended.Remove(name)
	}
}

// MayBeDataLoss reports whether lost leases or lost data could explain why the
// registry reports this, nil for "absent", in place of the known boot.
func MayBeDataLoss(known, reported *engine.Summary) bool {
	switch {
	case reported == nil:
		return true
	case reported.BootID != known.BootID:
		return reported.Generation < known.Generation
	case reported.EndedForGood():
		return false
	default:
		return known.EndedForGood() || reported.Generation < known.Generation ||
			reported.State == engine.Down || reported.State == engine.Incomplete
	}
}

// EndOf returns the known boot as down, with the reason that the registry's report implies.
func EndOf(known, reported *engine.Summary) engine.Summary {
	if reported != nil && reported.BootID == known.BootID {
		return *reported
	}
	end := *known
	end.State, end.Reason = engine.Down, engine.ReasonExpired
	if reported != nil {
		end.Reason, end.SupersededBy = engine.ReasonSuperseded, reported.BootID
	}
	return end
}
