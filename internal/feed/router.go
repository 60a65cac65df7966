package feed

import (
	"context"
	"errors"

	"github.com/kvregistry/kvregistry/engine"
)

// A Router is something that a feed can fill. Each step calls List, Check and Apply, in that order and never concurrently.
type Router interface {
	List(ctx context.Context) (Listing, error)
	// Check says, by name, why the router cannot take some of the engines.
	Check(ctx context.Context, engines []*engine.Summary) map[string]error
	// Apply starts the changes, and returns the problems that hold now. None of them ends the feed.
	Apply(ctx context.Context, changes Changes) []error
	// Close waits for what the other methods have left running, which ends with their ctx.
	Close()
}

// A Notifier is a Router that hears of changes by itself. Run calls Notify before the first step.
type Notifier interface {
	// Notify has wake called, from any goroutine, whenever List or Check may answer otherwise.
	Notify(wake func())
}

// ErrPending marks an answer of Check that will soon be replaced.
var ErrPending = errors.New("the feed is still checking it")

// Listing is what a router holds, and how it behaves.
type Listing struct {
	Workers []Listed
	Traits
}

// Traits are the differences between routers that a decision depends on.
type Traits struct {
	// MixesModels says that the router picks its workers whatever model a request names.
	MixesModels bool
	// PairsBoth says that a worker of role both can be either side of a pair.
	PairsBoth bool
	// ObeysLabels says that two workers that have a Pool are paired only if it is equal.
	ObeysLabels bool
	// PairsLoneDecoders says that a decoder with no prefill of its Pool is paired with any.
	PairsLoneDecoders bool
	// Atomic says that all the changes of one Apply take effect at once.
	Atomic bool
	// HandsOver says that Apply takes Changes.HandOvers.
	HandsOver bool
	// BlamesBothSides says that a dead worker opens the circuit breakers of its partners too.
	BlamesBothSides bool
	// ListsLate says that the listing may lack an earlier feed's workers until the registry has named them.
	ListsLate bool
	// JobSlots is how many changes the router works on at once, or 0 for any number.
	JobSlots int
}

// Listed is a worker that a router has, or has been asked to add. One whose Pool is being changed is listed with each.
type Listed struct {
	Worker
	Owner   Owner
	Phase   Phase
	Healthy bool
}

// Owner identifies the feed that added a worker. It is zero for a worker that no feed added.
type Owner struct {
	Name string
	// Filter is a FilterMark. It is empty for a feed that manages all workers of its Name.
	Filter string
}

// Phase is how far a worker is on its way into or out of a router. Only a Routed worker can be changed.
type Phase int

const (
	// Routed workers get requests.
	Routed Phase = iota
	// Arriving workers may get requests at any moment.
	Arriving
	// Stuck workers have been Arriving for too long. An addition cannot be called back.
	Stuck
	// Leaving workers may get requests until the router has done their removal.
	Leaving
	// Retired workers get no requests, but their endpoint cannot be added again yet.
	Retired
)

// Changes are safe to make in any order, except that the hand-overs follow the removals.
type Changes struct {
	// Keep has the feed's workers that stay as they are.
	Keep []Worker
	Add  []Worker
	// Relabel has the workers that need another Pool.
	Relabel   []Worker
	Remove    []Removal
	HandOvers []HandOver
}

// Removal is a worker that must leave, and why.
type Removal struct {
	Worker
	Cause string
}

// HandOver is a switch of pools while the old one still serves. The router's package makes it with the shortest gap
// that the router allows, and never lets a worker of From meet one of To. It may add as little as one worker of
// each role. If it cannot add those, it should leave From in place.
type HandOver struct {
	From, To []Worker
}
