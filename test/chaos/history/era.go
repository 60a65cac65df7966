package history

import (
	"math"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// Forever is later than any Op.
const Forever = time.Duration(math.MaxInt64)

// Era is one engine's Ops over a stretch in which etcd kept its data.
type Era struct {
	Engine string
	From   time.Duration
	// Start is the engine when the era began: zero in the first, and otherwise
	// as the first survey after the loss found it.
	Start Sighting
	Ops   []Op
}

// Eras splits the history at each wipe and restore. What happens from there to
// the next survey is in no era, as the fleet is rebuilding the registry.
func (h History) Eras() []Era {
	var (
		eras  []Era
		start Survey
	)
	for {
		until := Forever
		for _, f := range h.Faults {
			if f.LosesData && f.From >= start.At {
				until = min(until, f.From)
			}
		}
		eras = append(eras, h.between(start, until)...)
		found := false
		for _, s := range h.Surveys {
			if found = s.At > until; found {
				start = s
				break
			}
		}
		if !found {
			return eras
		}
	}
}

func (h History) between(start Survey, until time.Duration) []Era {
	var eras []Era
	index := map[string]int{}
	for _, op := range h.Ops {
		if op.Call < start.At || op.Call >= until {
			continue
		}
		if op.Return >= until { // The answer may come from after the loss.
			op.Code, op.Seen = engine.CodeUnavailable, Sighting{}
		}
		i, known := index[op.Engine]
		if !known {
			i, index[op.Engine] = len(eras), len(eras)
			eras = append(eras, Era{Engine: op.Engine, From: start.At})
			for _, view := range start.Replicas { // They agree, or the run has failed.
				eras[i].Start = view[op.Engine]
			}
		}
		eras[i].Ops = append(eras[i].Ops, op)
	}
	return eras
}
