package engine

import "fmt"

// The limits of one request for many lookups.
const (
	MaxLookups = 256
	// MaxLookupsBytes bounds the worker data of a reply. Each lookup that would pass it gets CodeTooLarge.
	MaxLookupsBytes = 16 << 20
)

// LookupRequests asks for the workers of many engines.
type LookupRequests struct {
	Lookups []LookupRequest `json:"lookups" jsonschema:"maxItems=256"`
}

// LookupRequest asks for one engine's workers.
type LookupRequest struct {
	Name string `json:"name" schema:"Name"`
	// DP picks one DP rank.
	DP *int `json:"dp,omitzero" jsonschema:"minimum=0"`
	// BootID, unless it is absent or empty, must be the UUID of the current boot.
	BootID string `json:"boot_id,omitzero"`
	// Version, if given, must be the current one.
	Version string `json:"version,omitzero"`
}

// Normalize checks the requests, and makes their boot ids canonical.
func (r *LookupRequests) Normalize() error {
	if r.Lookups == nil {
		return Errorf(CodeInvalid, "lookups is absent: want an array of the engines to look up")
	}
	if len(r.Lookups) > MaxLookups {
		return Errorf(CodeInvalid, "lookups has %d entries: want at most %d", len(r.Lookups), MaxLookups)
	}
	for i := range r.Lookups {
		if err := r.Lookups[i].normalize(); err != nil {
			return within(fmt.Sprintf("lookups[%d]", i), err)
		}
	}
	return nil
}

func (r *LookupRequest) normalize() (err error) {
	if r.BootID != "" {
		r.BootID, err = ParseUUID("boot_id", r.BootID)
	}
	if r.DP != nil {
		err = firstError(err, checkRange("dp", *r.DP, 0, maxExact))
	}
	return firstError(CheckName("name", r.Name), err)
}

// LookupResults answers LookupRequests, in their order.
type LookupResults struct {
	Lookups []LookupResult `json:"lookups"`
}

// LookupResult is either an engine with its workers, or the refusal that its own lookup would get.
type LookupResult struct {
	Engine *Summary `json:"engine,omitzero"`
	// Workers are in rank order.
	Workers []Worker `json:"workers,omitzero"`
	Error   *Error   `json:"error,omitzero"`
}
