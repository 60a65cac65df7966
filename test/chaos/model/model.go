// Package model is the registry as one sequential object for each name, and
// asks porcupine whether a history could have come from it.
//
// Leases are not in the state, since one may lapse at any time: "expired" and
// "incomplete" are legal answers for any boot that has not ended.
package model

import (
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/test/chaos/history"
)

type state struct {
	boot    int
	epochs  [history.Ranks]int
	drained bool
	ended   bool
	// mayEnd is set by a request that does not say whether it ended the boot.
	mayEnd bool
}

// Check reports whether the segment is linearizable, or porcupine.Unknown after the timeout.
func Check(segment history.Segment, timeout time.Duration) porcupine.CheckResult {
	start := state{boot: segment.Start.Boot, drained: segment.Start.Drained}
	for _, w := range segment.Start.Workers {
		start.epochs[w.Rank] = w.Epoch
	}
	return porcupine.CheckOperationsTimeout(porcupine.Model{
		Init: func() any { return start },
		Step: func(before, op, _ any) (bool, any) {
			s := before.(state)
			legal := s.step(op.(history.Op))
			return legal, s
		},
	}, operations(segment.Ops), timeout)
}

func (s *state) step(op history.Op) (legal bool) {
	switch {
	case op.Kind == history.Read:
		return s.shows(op)
	case op.Kind == history.Release, op.Kind == history.Evict && op.Indeterminate():
		// Releasing a lapsed lease succeeds too, and does nothing.
		s.mayEnd = s.mayEnd || op.Boot == s.boot
		return true
	case op.Indeterminate():
		s.write(op)
		return true
	case op.Code == "":
		return s.write(op)
	default:
		return s.shows(op)
	}
}

// write reports whether the registry would have taken it.
func (s *state) write(op history.Op) bool {
	if op.Kind == history.Register && op.Boot > s.boot {
		*s = state{boot: op.Boot}
	}
	if op.Boot != s.boot {
		return false
	}
	switch op.Kind {
	case history.Register:
		if s.ended {
			return false
		}
		s.epochs[op.Rank] = max(s.epochs[op.Rank], op.Epoch)
	case history.Evict:
		s.ended = true
	default:
		s.drained = op.Kind == history.Drain
	}
	return true
}

// shows reports whether a read's answer, or a write's refusal, fits the state.
func (s *state) shows(op history.Op) bool {
	seen := op.Seen
	switch {
	case op.Code == engine.CodeNotFound:
		return s.boot == 0
	case s.boot == 0, seen.Boot != 0 && seen.Boot != s.boot:
		return false
	case op.Code == engine.CodeSuperseded:
		return op.Boot != s.boot && (op.Kind != history.Register || op.Boot < s.boot)
	case op.Boot != 0 && op.Boot != s.boot:
		return false
	case seen.EndedForGood():
		s.ended = s.ended || s.mayEnd
		return s.ended
	case s.ended:
		return false
	}
	for _, w := range seen.Workers {
		if w.Rank >= history.Ranks || w.Epoch != s.epochs[w.Rank] {
			return false
		}
	}
	return op.Code != "" || seen.Drained == s.drained
}
