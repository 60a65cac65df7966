package feed

import (
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// switchDetector tells a switch of pool from engines that come and go, for the feed's report.
type switchDetector struct {
	// chosen has the last step's workers by model, and then by boot id.
	chosen map[string]map[string]string
	// held has the names of the engines that were held, and have not been fed since.
	held map[string]bool
	last *engine.PoolSwitch
}

// step returns the last switch, or nil.
func (s *switchDetector) step(in Input, d Decision, memory Memory) *engine.PoolSwitch {
	chosen, held := map[string]map[string]string{}, map[string]bool{}
	for _, w := range memory.workers {
		if w.chosen && len(w.Boots) > 0 {
			if chosen[w.Model] == nil {
				chosen[w.Model] = map[string]string{}
			}
			chosen[w.Model][w.Boots.firstID()] = w.Name()
		}
	}
	for _, e := range d.LeftOut {
		held[e.Engine] = e.Kind == Held || s.held[e.Engine] && e.Kind == Waiting
	}
	for _, model := range slices.Sorted(maps.Keys(chosen)) {
		from, to := onlyIn(s.chosen[model], chosen[model]), onlyIn(chosen[model], s.chosen[model])
		// The old pool is pushed out, or it has gone and one that waited takes its place.
		ousted := slices.ContainsFunc(from, func(name string) bool { return held[name] })
		succeeded := len(from) == len(s.chosen[model]) && slices.ContainsFunc(to, func(name string) bool { return s.held[name] })
		if len(from) > 0 && len(to) > 0 && (ousted || succeeded) && in.Pairing != Warn {
			next := &engine.PoolSwitch{Number: 1, Old: first(from, engine.MaxFeedSwitchNames), New: first(to, engine.MaxFeedSwitchNames)}
			if s.last != nil {
				next.Number += s.last.Number
			}
			s.last = next
		}
	}
	s.chosen, s.held = chosen, held
	return s.last
}

// onlyIn returns the sorted names of the boots that a has and b lacks.
func onlyIn(a, b map[string]string) (names []string) {
	for id, name := range a {
		if _, both := b[id]; !both && engine.CheckName("", name) == nil {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}
