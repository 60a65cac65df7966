package routers

// Contents is what a router holds now, and how it pairs what it holds.
type Contents struct {
	Workers []Listed
	// Feed is the Listed.Feed of the workers that this feed adds.
	Feed string
	// MixesModels says that the router picks its workers whatever model a request names.
	MixesModels bool
	// PairsBoth says that a worker of role both can be either side of a pair.
	PairsBoth bool
	Labels    LabelSupport
	// PairsLoneDecoders says that a decoder with no prefill of its label is paired with any.
	PairsLoneDecoders bool
	// Atomic says that all the changes of one Sync take effect at once.
	Atomic bool
	// Check says why the router cannot take a worker, or returns nil.
	Check func(Target) error
}

// LabelSupport says whether a router pairs only workers of one Target.Pool.
type LabelSupport int

// A router that has no prefill or decode yet may not show which it does.
const (
	LabelsUnknown LabelSupport = iota
	LabelsIgnored
	LabelsObeyed
)

// Listed is a worker that a router has, or has been asked to add.
type Listed struct {
	Target
	// Feed names the feed that added the worker. It is empty if none did.
	Feed string
	// Mine says that this feed manages the worker.
	Mine    bool
	Phase   Phase
	Healthy bool
}

// Phase is how far a worker is on its way into or out of a router.
type Phase int

const (
	// Routed workers get requests.
	Routed Phase = iota
	// Arriving workers may get requests at any moment.
	Arriving
	// Leaving workers may get requests until the router has done their removal.
	Leaving
	// Retired workers get no more requests, but their endpoint cannot be added again yet.
	Retired
)
