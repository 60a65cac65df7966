package fleet

import (
	"cmp"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// Side is the prefill or the decode side of one model and revision.
type Side struct {
	// Model is the model's served name.
	Model string `json:"model"`
	// Revision is the model's.
	Revision string      `json:"revision,omitzero"`
	Role     engine.Role `json:"role"`
}

// Gap is a side that would have no engine left to serve with.
type Gap struct {
	Side
	// Leaving names the engines that would leave.
	Leaving []string `json:"leaving" schema:"Name"`
	// Unpaired says that ready engines would be left on this side, but none that pairs.
	Unpaired bool `json:"unpaired,omitzero"`
}

// Gaps returns the sides that would lose their last ready engine, or the last that pairs, if the named ones left.
func Gaps(engines []*engine.Summary, leaving []string) (gaps []Gap) {
	leaving = slices.Sorted(slices.Values(leaving))
	leaves := func(name string) bool {
		_, found := slices.BinarySearch(leaving, name)
		return found
	}
	var staying []*engine.Summary
	losing, keeping := map[Side][]string{}, map[Side]bool{}
	for _, s := range engines {
		if !leaves(s.Name) {
			staying = append(staying, s)
		}
		for _, side := range readySides(s) {
			if leaves(s.Name) {
				losing[side] = append(losing[side], s.Name)
			} else {
				keeping[side] = true
			}
		}
	}
	before, after := pooledSides(engines), pooledSides(staying)
	for side, names := range losing {
		// Engines of the side may share a pool with others that give no revision, or the reverse.
		outlasts := func(pooled []string) bool {
			return slices.ContainsFunc(pooled, func(name string) bool { return !leaves(name) })
		}
		losesPool := len(after[side]) == 0 && slices.ContainsFunc(before[side], func(pooled []string) bool { return !outlasts(pooled) })
		if losesPool || !keeping[side] && len(before[side]) == 0 {
			gaps = append(gaps, Gap{side, names, keeping[side]})
		}
	}
	slices.SortFunc(gaps, func(a, b Gap) int {
		return cmp.Or(cmp.Compare(a.Model, b.Model), cmp.Compare(a.Revision, b.Revision), cmp.Compare(b.Role, a.Role))
	})
	return gaps
}

// pooledSides returns, for each side, the engines of its role in each pool that it has a part in.
func pooledSides(engines []*engine.Summary) map[Side][][]string {
	revisions := make(map[string]string, len(engines))
	for _, s := range engines {
		revisions[s.Name] = s.Model.Revision
	}
	sides := map[Side][][]string{}
	for _, pool := range plan.NewPools(engines).Pools {
		for role, names := range map[engine.Role][]string{engine.Prefill: pool.Prefill, engine.Decode: pool.Decode} {
			seen := map[Side]bool{}
			for _, name := range names {
				if side := (Side{pool.Model, revisions[name], role}); !seen[side] {
					seen[side], sides[side] = true, append(sides[side], names)
				}
			}
		}
	}
	return sides
}

func readySides(s *engine.Summary) (sides []Side) {
	if s.State == engine.Ready && s.Role.Produces() {
		sides = append(sides, Side{s.Model.Name, s.Model.Revision, engine.Prefill})
	}
	if s.State == engine.Ready && s.Role.Consumes() {
		sides = append(sides, Side{s.Model.Name, s.Model.Revision, engine.Decode})
	}
	return sides
}
