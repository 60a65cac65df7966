package history

import (
	"math"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// Forever is later than any Op.
const Forever = time.Duration(math.MaxInt64)

// Segment is one engine's Ops over a stretch in which etcd kept its data.
type Segment struct {
	Engine string
	From   time.Duration
	// Start is the engine when the segment began: zero in the first, and otherwise
	// as the first survey after the loss found it.
	Start Observation
	Ops   []Op
}

// Segments splits the history at each wipe and restore. What happens from there to
// the next survey is in no segment, as the fleet is rebuilding the registry.
func (h History) Segments() []Segment {
	var (
		segments []Segment
		start    Survey
	)
	for {
		until := Forever
		for _, f := range h.Faults {
			if f.LosesData && f.From >= start.At {
				until = min(until, f.From)
			}
		}
		segments = append(segments, h.between(start, until)...)
		next := slices.IndexFunc(h.Surveys, func(s Survey) bool { return s.At > until })
		if next < 0 {
			return segments
		}
		start = h.Surveys[next]
	}
}

func (h History) between(start Survey, until time.Duration) []Segment {
	var segments []Segment
	index := map[string]int{}
	for _, op := range h.Ops {
		if op.Call < start.At || op.Call >= until {
			continue
		}
		if op.Return >= until { // The answer may come from after the loss.
			op.Code, op.Seen = engine.CodeUnavailable, Observation{}
		}
		i, known := index[op.Engine]
		if !known {
			i, index[op.Engine] = len(segments), len(segments)
			segments = append(segments, Segment{Engine: op.Engine, From: start.At})
			for _, view := range start.Replicas { // They agree, or the run has failed.
				segments[i].Start = view[op.Engine]
			}
		}
		segments[i].Ops = append(segments[i].Ops, op)
	}
	return segments
}
