package validate

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/test/chaos/history"
)

// longestPause is how long an owner that renews on time has no request out. Its interval is a third of the TTL.
const longestPause = history.TTL / 2

type stretch struct{ from, to time.Duration }

// onTime returns when a lease's owner held it and kept renewing, whether or not a replica
// answered. That lasts from an acknowledged registration until it hears that the lease is gone.
func onTime(requests []history.Op) (stretches []stretch) {
	slices.SortFunc(requests, func(a, b history.Op) int { return cmp.Compare(a.Call, b.Call) })
	held := false
	for _, op := range requests {
		last := len(stretches) - 1
		held = held && op.Call <= stretches[last].to
		switch {
		case !held && op.Kind == history.Register && op.Code == "":
			stretches, held = append(stretches, stretch{op.Return, op.Call + longestPause}), true
		case !held:
		case op.Code == engine.CodeLeaseNotFound:
			stretches[last].to, held = op.Return, false
		default:
			stretches[last].to = max(stretches[last].to, op.Return+longestPause)
		}
	}
	return stretches
}

// checkExpiries goes by the engines that never restart, of which only a lapse can take a rank away.
func (f *findings) checkExpiries(ops []history.Op) {
	type lease struct {
		engine string
		rank   int
	}
	requests, stretches := map[lease][]history.Op{}, map[lease][]stretch{}
	for _, op := range ops {
		if strings.HasPrefix(op.Engine, history.SteadyPrefix) && (op.Kind == history.Register || op.Kind == history.Renew) {
			requests[lease{op.Engine, op.Rank}] = append(requests[lease{op.Engine, op.Rank}], op)
		}
	}
	for l := range requests {
		stretches[l] = onTime(requests[l])
	}
	ready := map[[2]string]bool{}
	for _, op := range ops {
		lapsed := op.Code == engine.CodeIncomplete || op.Seen.State == engine.Incomplete || op.Seen.Reason == engine.ReasonExpired
		// A watcher may hear late of the first registrations, so only an engine that it had counts.
		watched := op.Kind == history.Notice && ready[[2]string{op.Via, op.Engine}]
		if op.Kind == history.Notice && op.Seen.State == engine.Ready {
			ready[[2]string{op.Via, op.Engine}] = true
		}
		wrong := lapsed && op.Settled && (watched || op.Fresh())
		for rank := range history.Ranks {
			wrong = wrong && slices.ContainsFunc(stretches[lease{op.Engine, rank}], func(s stretch) bool {
				return s.from < op.Call && op.Return <= s.to
			})
		}
		if wrong {
			f.add(FalseExpiry, "%v", op)
		}
	}
}
