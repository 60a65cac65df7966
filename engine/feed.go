package engine

import (
	"cmp"
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"time"
)

// The bounds of a FeedReport.
const (
	// MaxFeedModels bounds its Models.
	MaxFeedModels = 64
	// MaxFeedNames bounds the Engines of all its Models together.
	MaxFeedNames = 256
	// MaxFeedFaults bounds its Engines.
	MaxFeedFaults = 64
	// MaxFeedProblems bounds its Problems.
	MaxFeedProblems = 4
	// MaxFeedSwitchNames bounds each side of a switch.
	MaxFeedSwitchNames = 32
	// MaxFeedText is in bytes, and bounds each of its texts.
	MaxFeedText = 512
	// MaxFeedReportBytes bounds the whole as JSON.
	MaxFeedReportBytes = 256 << 10
)

// FeedReport is what a feed says of its router. It replaces the feed's last report.
type FeedReport struct {
	// Kind is the kind of router, as `kvregistry feed` names it.
	Kind string `json:"kind" schema:"Name"`
	// Router is the router's URL, or the absolute path of its file. A URL loses its credentials, query and fragment.
	Router string `json:"router" jsonschema:"minLength=1,maxLength=512"`
	// Host is the name of the machine that the feed runs on.
	Host string `json:"host,omitzero" jsonschema:"maxLength=512"`
	// Selector is the feed's filter.
	Selector FeedSelector `json:"selector,omitzero"`
	// TTLSeconds is that of the feed's lease.
	TTLSeconds int `json:"ttl_seconds,omitzero" jsonschema:"minimum=2,maximum=300,default=10"`
	// Error says why the feed cannot read the router. The rest is then what it last saw.
	Error string `json:"error,omitzero" jsonschema:"maxLength=512"`
	// NoWatch says that the feed has long had no watch on the registry, although it could report.
	NoWatch bool `json:"no_watch,omitzero"`
	// MixesModels says that the router picks its workers whatever model a request names.
	MixesModels bool `json:"mixes_models,omitzero"`
	// WantedModel is the one model that such a router should serve, as far as the feed can tell.
	WantedModel string `json:"wanted_model,omitzero" jsonschema:"maxLength=512"`
	// Models has the workers that get requests, whoever added them.
	Models []RouterModel `json:"models,omitempty" jsonschema:"maxItems=64"`
	// Engines has those that are not fed as they should be, the gravest first.
	Engines []FeedEngine `json:"engines,omitempty" jsonschema:"maxItems=64"`
	// Omitted counts the entries that Engines has no room for.
	Omitted int `json:"omitted,omitzero" jsonschema:"minimum=0"`
	// Problems are the feed's troubles with the router in the last 10 s, such as changes that it has refused.
	Problems []string `json:"problems,omitempty" jsonschema:"maxItems=4"`
	// Switch is the feed's last switch of pool.
	Switch *PoolSwitch `json:"switch,omitzero"`
}

// FeedSelector says which engines a feed takes. An absent field selects all.
type FeedSelector struct {
	Role Role `json:"role,omitzero"`
	// Model is the model's served name.
	Model string `json:"model,omitzero" jsonschema:"maxLength=512"`
	// Revision is the model's.
	Revision string `json:"revision,omitzero" jsonschema:"maxLength=512"`
	// Labels must all be an engine's.
	Labels map[string]string `json:"labels,omitempty"`
}

// RouterModel counts one model's workers in a router. The engines that share an endpoint are one worker.
type RouterModel struct {
	// Model is absent for workers that were added by hand, and that the registry does not know.
	Model string `json:"model,omitzero" jsonschema:"maxLength=512"`
	// Prefill counts the prefill workers.
	Prefill int `json:"prefill" jsonschema:"minimum=0"`
	// Decode counts the decode workers.
	Decode int `json:"decode" jsonschema:"minimum=0"`
	// Both counts the workers of the role both, which serve alone.
	Both int `json:"both" jsonschema:"minimum=0"`
	// Adding counts the workers that are on their way in, and not yet stuck.
	Adding int `json:"adding,omitzero" jsonschema:"minimum=0"`
	// Engines names the first engine of each worker, for up to 256 workers of a report.
	Engines []string `json:"engines,omitempty" schema:"Name"`
}

// FeedStatus says what is the matter with an engine in one feed.
type FeedStatus string

// The statuses.
const (
	// FeedFailed engines cannot serve a request that those in the router can.
	FeedFailed FeedStatus = "failed"
	// FeedStuck engines are not added or removed by the router, or it takes them for unhealthy.
	FeedStuck FeedStatus = "stuck"
	// FeedRefused engines are ones that this router cannot use.
	FeedRefused FeedStatus = "refused"
	// FeedMismatched engines are fed although they fail with others, as under --pairing warn.
	FeedMismatched FeedStatus = "mismatched"
	// FeedHeld engines cannot be in the router with those that are.
	FeedHeld FeedStatus = "held"
	// FeedWaiting engines will be added without anyone's help.
	FeedWaiting FeedStatus = "waiting"
)

// FeedStatuses lists them, the gravest first.
func FeedStatuses() []FeedStatus {
	return []FeedStatus{FeedFailed, FeedStuck, FeedRefused, FeedMismatched, FeedHeld, FeedWaiting}
}

// Holds reports whether the feed itself keeps the engine out of the router until something changes.
func (s FeedStatus) Holds() bool { return s == FeedFailed || s == FeedRefused || s == FeedHeld }

// FeedEngine is an engine that is not fed as it should be, and why.
type FeedEngine struct {
	Name string `json:"name" schema:"Name"`
	// BootID is the UUID of the boot that the entry is about. If it is absent or empty, the entry holds for any boot.
	BootID string     `json:"boot_id,omitzero"`
	Status FeedStatus `json:"status"`
	// Against names the worker that a held engine cannot be with, or that a failed one was tried with.
	Against string `json:"against,omitzero" jsonschema:"maxLength=512"`
	// Leg is the leg of a failed engine's request that went wrong.
	Leg Role `json:"leg,omitzero"`
	// Reason says why, in the feed's words.
	Reason string `json:"reason,omitzero" jsonschema:"maxLength=512"`
	// Since is when it got this status, by the feed's clock.
	Since time.Time `json:"since,omitzero"`
}

// Why is the reason, with the other engine and the leg where there are any.
func (e *FeedEngine) Why() string {
	switch {
	case e.Status == FeedFailed:
		request := "a real request"
		if e.Against != "" {
			request += " with " + e.Against
		}
		if e.Leg != "" {
			request = fmt.Sprintf("the %s leg of %s", e.Leg, request)
		}
		return strings.TrimSuffix(request+" failed: "+e.Reason, ": ")
	case e.Against != "":
		return strings.TrimSuffix("it cannot serve beside "+e.Against+": "+e.Reason, ": ")
	default:
		return cmp.Or(e.Reason, "the feed gives no reason")
	}
}

// PoolSwitch is a feed's change from one pool to another.
type PoolSwitch struct {
	// Number counts the feed's switches since it started.
	Number int `json:"number" jsonschema:"minimum=1"`
	// Old has the first engines that left.
	Old []string `json:"old,omitempty" schema:"Name" jsonschema:"maxItems=32"`
	// New has the first engines that took their place.
	New []string `json:"new,omitempty" schema:"Name" jsonschema:"maxItems=32"`
}

// FeedState says whether a feed still reports: "unconfirmed" means that its lease has only just lapsed, or that the registry is unsettled.
type FeedState string

// The states of a feed.
const (
	FeedLive        FeedState = "live"
	FeedUnconfirmed FeedState = "unconfirmed"
	FeedLost        FeedState = "lost"
)

// Feed is one feed process, with its last report.
type Feed struct {
	Namespace string `json:"namespace" schema:"Name"`
	// ID is a digest of the feed's lease.
	ID    string    `json:"id" schema:"FeedID"`
	State FeedState `json:"state"`
	// By is the name of the token that reported.
	By string `json:"by,omitzero"`
	// StartedAt is the time of the first report.
	StartedAt time.Time `json:"started_at"`
	// ChangedAt is the time of the last report that said something new.
	ChangedAt time.Time `json:"changed_at"`
	// LostAt is when the lease of a lost feed was found to have lapsed.
	LostAt time.Time `json:"lost_at,omitzero"`
	// Name is what findings and events call the router.
	Name   string     `json:"name"`
	Report FeedReport `json:"report"`
}

// Feeds lists a namespace's feeds, by the name of their router.
type Feeds struct {
	Feeds []Feed `json:"feeds"`
}

var feedID = regexp.MustCompile(`^[0-7][0-9a-f]{15}$`)

// CheckFeedID refuses, as CodeInvalid, what cannot be the ID of a Feed.
func CheckFeedID(id string) error {
	if !feedID.MatchString(id) {
		return invalid("the feed's id", id, "want the 16 hex digits that `kvregistry feeds` shows")
	}
	return nil
}

// IsLocal reports whether Router means another router on each machine, as a file or a loopback address does.
func (r *FeedReport) IsLocal() bool {
	u, err := url.Parse(r.Router)
	return strings.HasPrefix(r.Router, "/") || err == nil && (IsLoopback(u.Hostname()) || u.Hostname() == "0.0.0.0" || u.Hostname() == "::")
}

// RouterName tells the router from all others.
func (r *FeedReport) RouterName() string {
	if r.IsLocal() && r.Host != "" {
		return r.Router + " on " + r.Host
	}
	return r.Router
}

// Overlaps reports whether some engine could fit both selectors.
func (s *FeedSelector) Overlaps(other *FeedSelector) bool {
	for key, value := range s.Labels {
		if theirs, given := other.Labels[key]; given && theirs != value {
			return false
		}
	}
	agree := func(a, b string) bool { return a == "" || b == "" || a == b }
	return agree(string(s.Role), string(other.Role)) && agree(s.Model, other.Model) && agree(s.Revision, other.Revision)
}
