package routers

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// urgentFor is how long a switch of pools is followed as fast as the router answers.
const urgentFor = time.Second

// admit sets c.targets to our chosen workers, but for those that must wait until the router has dropped others.
func (p *pairer) admit(r *rules, chosen []*candidate, labelling, separated bool, c *choice) {
	p.chosen = map[string]Target{}
	for _, m := range chosen {
		if !labelling {
			m.Pool = ""
		}
		if m.mine {
			p.chosen[m.key] = m.Target
		}
	}
	routed := r.routed(p.chosen, separated)
	var waitingFor *candidate
	for _, m := range chosen {
		if !m.mine {
			continue
		}
		now, present := routed.current[m.key]
		unchanged := present && (!separated || now.Pool == m.Pool)
		if unchanged || p.mode == PairingWarn {
			c.targets = append(c.targets, m.Target)
			continue
		}
		obstacle := routed.obstacle(m)
		if obstacle != nil {
			waitingFor, m.Pool = obstacle, now.Pool
		}
		if obstacle == nil || present {
			c.targets = append(c.targets, m.Target)
		}
	}
	p.pace(waitingFor, c)
}

// pace asks for the next step as soon as the wait for a removal may be over.
func (p *pairer) pace(waitingFor *candidate, c *choice) {
	if waitingFor == nil {
		p.waitingSince = time.Time{}
		return
	}
	p.waitingSince = cmp.Or(p.waitingSince, time.Now())
	waited := time.Since(p.waitingSince)
	c.Urgent, c.Busy = waited < urgentFor, c.Busy || waited < fastPollFor
	if waited >= fastPollFor {
		c.Problems = append(c.Problems, fmt.Errorf("engines that would fail with %s are not added until the router has dropped it", waitingFor.URL))
	}
}

// routed is what may get a request now, or at any moment.
type routed struct {
	*rules
	separated bool
	// current has our workers that are chosen, as the router has them.
	current map[string]Target
	// byLabel has them all. Those that every label meets are under "".
	byLabel map[string]*group
	// unknown has our workers that are on their way out, and whose specs we never saw.
	unknown []*candidate
}

func (r *rules) routed(chosen map[string]Target, separated bool) *routed {
	in := &routed{rules: r, separated: separated, current: map[string]Target{}, byLabel: map[string]*group{}}
	for _, w := range r.Workers {
		m := &candidate{Target: w.Target, key: engine.CanonicalEndpoint(w.URL)}
		t, ok := chosen[m.key]
		stays := w.Mine && ok && t.Boots.same(w.Boots) && (w.Phase == Routed || w.Phase == Arriving)
		if stays {
			in.current[m.key] = w.Target
		}
		if w.Phase == Retired || w.Mine && r.Atomic {
			continue
		}
		if w.Spec == nil && w.Mine && !stays {
			in.unknown = append(in.unknown, m)
		}
		m.spec = r.essence(w.Spec)
		if !separated {
			m.Pool = ""
		}
		in.byLabel[m.Pool] = cmp.Or(in.byLabel[m.Pool], newGroup())
		in.byLabel[m.Pool].add(m)
	}
	return in
}

// obstacle returns a worker that must leave, or get another label, before m can come.
func (in *routed) obstacle(m *candidate) *candidate {
	_, present := in.current[m.key]
	for _, label := range slices.Sorted(maps.Keys(in.byLabel)) {
		// A worker that gets its first label meets no other that it did not meet before.
		if present && label == "" || label != "" && m.Pool != "" && label != m.Pool {
			continue
		}
		if c := in.conflict(m, in.byLabel[label]); c != nil {
			return c.with
		}
	}
	for _, other := range in.unknown {
		if in.meet(m.Role, other.Role) {
			return other
		}
	}
	return nil
}
