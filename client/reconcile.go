package client

import (
	"maps"
	"reflect"
	"slices"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/kvregistry/kvregistry/engine"
)

// rememberedEnds bounds the ended boots that a fleet remembers.
const rememberedEnds = 8192

// fleet is what a client believes after the events so far. It does no I/O.
type fleet struct {
	settled bool
	live    map[string]*engine.Summary
	// ended holds each name's last boot, so that a replica that is behind
	// cannot bring a dead one back.
	ended *simplelru.LRU[string, *engine.Summary]
	// doubted is what the registry said while unsettled and was not believed.
	// Nil stands for "absent".
	doubted map[string]*engine.Summary
	// changes collects the result of one apply.
	changes []engine.Summary
}

func newFleet() *fleet {
	ended, _ := simplelru.NewLRU[string, *engine.Summary](rememberedEnds, nil) // It fails only for a size of 0.
	return &fleet{live: map[string]*engine.Summary{}, ended: ended, doubted: map[string]*engine.Summary{}}
}

// apply returns the engines that the event changed. A boot's end comes before its successor.
func (f *fleet) apply(e Event) []engine.Summary {
	f.changes = nil
	switch e.Type {
	case engine.EventSnapshot:
		f.settled = e.Settled
		clear(f.doubted)
		absent := maps.Clone(f.live)
		for _, s := range e.Engines {
			delete(absent, s.Name)
			f.hear(s.Name, &s)
		}
		for _, name := range slices.Sorted(maps.Keys(absent)) {
			f.hear(name, nil)
		}
	case engine.EventBookmark:
		if f.settled = e.Settled; f.settled {
			for _, name := range slices.Sorted(maps.Keys(f.doubted)) {
				f.hear(name, f.doubted[name])
			}
		}
	case engine.EventEngine:
		f.hear(e.Engine.Name, &e.Engine)
	case engine.EventDown:
		// The end of an earlier boot says nothing about its successor.
		if ours := f.live[e.Engine.Name]; ours != nil && ours.BootID != e.Engine.BootID &&
			(ours.BootID == e.Engine.SupersededBy || f.doubted[ours.Name] == nil && ours.Generation > e.Engine.Generation) {
			break
		}
		f.hear(e.Engine.Name, &e.Engine)
	}
	return f.changes
}

// known returns the name's latest boot, live or ended, or nil.
func (f *fleet) known(name string) *engine.Summary {
	if s := f.live[name]; s != nil {
		return s
	}
	s, _ := f.ended.Peek(name)
	return s
}

func (f *fleet) hear(name string, theirs *engine.Summary) {
	if ours := f.known(name); !f.settled && ours != nil && doubtful(ours, theirs) {
		f.doubted[name] = theirs
		return
	}
	delete(f.doubted, name)
	ours := f.live[name]
	if ours != nil && (theirs == nil || theirs.State == engine.Down || theirs.BootID != ours.BootID) {
		last := endOf(ours, theirs)
		f.changes = append(f.changes, last)
		delete(f.live, name)
		f.ended.Add(name, &last)
	}
	switch {
	case theirs == nil:
	case theirs.State == engine.Down:
		f.ended.Add(name, theirs)
	case !reflect.DeepEqual(ours, theirs):
		f.changes = append(f.changes, *theirs)
		f.live[name] = theirs
		f.ended.Remove(name)
	}
}

// doubtful reports whether an unsettled registry might say theirs, nil for
// "absent", only because it has lost leases or data.
func doubtful(ours, theirs *engine.Summary) bool {
	switch {
	case theirs == nil:
		return true
	case theirs.BootID != ours.BootID:
		return theirs.Generation < ours.Generation
	case isFinal(theirs):
		return false
	default:
		return isFinal(ours) || theirs.Generation < ours.Generation || theirs.State == engine.Down || theirs.State == engine.Incomplete
	}
}

func isFinal(s *engine.Summary) bool {
	return s.State == engine.Down && s.Reason != engine.ReasonExpired
}

// endOf describes the end of our boot, given what the registry has in its place.
func endOf(ours, theirs *engine.Summary) engine.Summary {
	if theirs != nil && theirs.BootID == ours.BootID {
		return *theirs
	}
	last := *ours
	last.State, last.Reason = engine.Down, engine.ReasonExpired
	if theirs != nil {
		last.Reason, last.SupersededBy = engine.ReasonSuperseded, theirs.BootID
	}
	return last
}
