package routers

import (
	"fmt"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/plan"
)

// conflict is why a member cannot be in the router with another.
type conflict struct {
	with    *candidate
	reasons []engine.Mismatch
}

// conflict returns nil if the router may hold m along with the members of g.
func (r *rules) conflict(m *candidate, g *group) *conflict {
	c, known := g.conflicts[m.spec]
	if !known && m.spec != nil {
		c = r.findConflict(m.spec, g.examples)
		g.conflicts[m.spec] = c
	}
	return c
}

func (r *rules) findConflict(s *engine.Spec, others []*candidate) *conflict {
	var ofModel []*candidate
	for _, other := range others {
		switch o := other.spec; {
		case o == nil:
		case o.Model.Name != s.Model.Name:
			if r.MixesModels && (r.meet(s.Role, o.Role) || !r.pairs(s.Role) && !r.pairs(o.Role)) {
				return &conflict{other, []engine.Mismatch{mixedModels(s, o)}}
			}
		case r.pairs(o.Role):
			ofModel = append(ofModel, other)
		}
	}
	// Workers of one side do no harm until the router has the other.
	if !slices.ContainsFunc(ofModel, func(other *candidate) bool { return r.meet(s.Role, other.spec.Role) }) {
		return nil
	}
	if c := clash(s, ofModel); c != nil {
		return c
	}
	for _, other := range ofModel {
		if doubts := r.keptApart(s, other.spec); doubts != nil {
			return &conflict{other, doubts}
		}
	}
	return nil
}

// clash asks plan whether s and the others can be one pool. If s is the first of its side, nobody has compared the others yet.
func clash(s *engine.Spec, others []*candidate) *conflict {
	specs := make([]*engine.Spec, len(others))
	for i, other := range others {
		specs[i] = other.spec
	}
	if i, reasons := plan.Clash(s, specs); reasons != nil {
		return &conflict{others[i], reasons}
	}
	if slices.ContainsFunc(specs, func(o *engine.Spec) bool { return o.Role == s.Role || o.Role == engine.Both }) {
		return nil
	}
	for i := range specs {
		if _, reasons := plan.Clash(specs[i], specs[:i]); reasons != nil {
			return &conflict{others[i], reasons}
		}
	}
	return nil
}

// keptApart returns the doubts about a pair that does not fail, but that plan has put in two pools over an unproven revision.
func (r *rules) keptApart(a, b *engine.Spec) []engine.Mismatch {
	if x, y := r.poolOf[a], r.poolOf[b]; x == "" || y == "" || x == y || !r.meet(a.Role, b.Role) || !plan.Unproven(a, b) {
		return nil
	}
	if !a.Role.Produces() || !b.Role.Consumes() {
		a, b = b, a
	}
	return plan.Judge(a, b).Doubts
}

func mixedModels(a, b *engine.Spec) engine.Mismatch {
	detail := fmt.Sprintf("the router would mix the models %q and %q", a.Model.Name, b.Model.Name)
	if fleet.SameCheckpoint(a, b) {
		return engine.Mismatch{Code: plan.ModelMismatch, Detail: detail + ", which load one checkpoint. " + fleet.ServedNameAdvice}
	}
	return engine.Mismatch{Code: plan.ModelMismatch, Detail: detail + ", so each needs a router of its own, and a feed with --model"}
}
