package plan

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// NoPartner is the reason code of an engine whose model has no ready engine of the other role.
const NoPartner = "no_partner"

// Pools divides the ready engines. Each is in one pool, or is unpaired.
type Pools struct {
	// Pools are in the order of model, revision and id.
	Pools []Pool `json:"pools"`
	// Unpaired engines are in the order of their names.
	Unpaired []Unpaired `json:"unpaired"`
}

// Pool is a set of ready engines in which no prefill fails with any decode.
type Pool struct {
	// ID is a digest of one of the prefill specs. It stays the same while the
	// pool has the same prefill specs, however many engines have each.
	ID string `json:"id"`
	// Model is the model's served name.
	Model string `json:"model"`
	// Revision is that of the first member that gives one.
	Revision string `json:"revision,omitzero"`
	// Weights is the digest of the first member that gives one.
	Weights   string           `json:"weights,omitzero"`
	Connector engine.Connector `json:"connector"`
	// Prefill has sorted names. An engine whose role is both is on each side.
	Prefill []string `json:"prefill" schema:"Name"`
	// Decode has sorted names.
	Decode []string `json:"decode" schema:"Name"`
	// Warnings are the doubts about pairs in the pool.
	Warnings []engine.Mismatch `json:"warnings"`
}

// Size is the number of engines in the pool.
func (p *Pool) Size() int {
	size := len(p.Prefill)
	for _, name := range p.Decode {
		if _, both := slices.BinarySearch(p.Prefill, name); !both {
			size++
		}
	}
	return size
}

// Unpaired is a ready engine that no pool can take.
type Unpaired struct {
	Name string      `json:"name" schema:"Name"`
	Role engine.Role `json:"role"`
	// Model is the model's served name.
	Model string `json:"model"`
	// Revision is the model's.
	Revision string `json:"revision,omitzero"`
	// Weights is the digest of the checkpoint.
	Weights string `json:"weights,omitzero"`
	// Against names an engine of the same model that it clashes with, and Reasons
	// say why. Without one, the reason is NoPartner.
	Against string            `json:"against,omitzero" schema:"Name"`
	Reasons []engine.Mismatch `json:"reasons"`
}

// NewPools divides the ready engines into pools, and ignores the others.
//
// Pairing is not transitive, so pools are a choice. The spec that most engines
// have starts a pool with its commonest partner, and every other spec joins the
// first pool in which it clashes with no member. A revision on one side only keeps
// specs apart as long as each finds a pool otherwise. The result does not depend on
// the engines' order. The rules are applied to distinct specs, not to engines, and only
// to those that agree in the fields that must be equal.
func NewPools(engines []*engine.Summary) Pools {
	result := Pools{Pools: []Pool{}, Unpaired: []Unpaired{}}
	for _, groups := range groupByModel(engines) {
		x := newPartnerIndex(groups)
		var pools []*growingPool
		for _, strict := range []bool{true, false} {
			for _, seed := range groups {
				if pool := growPool(seed, x, strict); pool != nil {
					pool.place, pools = len(pools), append(pools, pool)
				}
			}
		}
		for _, g := range groups {
			if g.pool == nil {
				joinFirstPool(g, x)
			}
		}
		for _, g := range groups {
			if g.pool == nil {
				result.Unpaired = append(result.Unpaired, explain(g, groups, pools)...)
			}
		}
		for _, pool := range pools {
			result.Pools = append(result.Pools, poolOf(pool.members))
		}
	}
	slices.SortFunc(result.Pools, func(a, b Pool) int {
		return cmp.Or(strings.Compare(a.Model, b.Model), strings.Compare(a.Revision, b.Revision), strings.Compare(a.ID, b.ID))
	})
	slices.SortFunc(result.Unpaired, func(a, b Unpaired) int { return strings.Compare(a.Name, b.Name) })
	return result
}

// growingPool is a pool while it takes members.
type growingPool struct {
	// place is its index among the pools of its model.
	place   int
	members []*specGroup
}

func (p *growingPool) take(g *specGroup) {
	if g.pool == nil {
		g.pool, p.members = p, append(p.members, g)
	}
}

// growPool returns the pool that seed starts among the free groups, or nil if it is taken or has no partner there.
func growPool(seed *specGroup, x *partnerIndex, strict bool) *growingPool {
	if seed.pool != nil || !seed.fits(nil, strict) {
		return nil
	}
	candidates := x.candidates(seed)
	i := slices.IndexFunc(candidates, func(g *specGroup) bool { return g.pool == nil && g.fits([]*specGroup{seed}, strict) })
	if i < 0 {
		return nil
	}
	pool := new(growingPool)
	pool.take(seed)
	pool.take(candidates[i])
	// Every other member is a partner of one of these two.
	for _, g := range x.candidates(seed, candidates[i]) {
		if g.pool == nil && g.fits(pool.members, strict) {
			pool.take(g)
		}
	}
	return pool
}

// joinFirstPool puts g into the first pool that can take it, if one can.
func joinFirstPool(g *specGroup, x *partnerIndex) {
	var pools []*growingPool
	for _, partner := range x.candidates(g) {
		if partner.pool != nil {
			pools = append(pools, partner.pool)
		}
	}
	if len(pools) == 0 {
		return
	}
	slices.SortFunc(pools, func(a, b *growingPool) int { return a.place - b.place })
	strict := g.failsWithItsRevision(x)
	for _, pool := range slices.Compact(pools) {
		if g.fits(pool.members, strict) {
			pool.take(g)
			return
		}
	}
}

func poolOf(members []*specGroup) Pool {
	slices.SortFunc(members, func(a, b *specGroup) int { return strings.Compare(a.key, b.key) })
	spec := members[0].spec
	pool := Pool{Model: spec.Model.Name, Connector: connectorName(spec), Warnings: []engine.Mismatch{}}
	for _, g := range members {
		pool.Revision, pool.Weights = cmp.Or(pool.Revision, g.spec.Model.Revision), cmp.Or(pool.Weights, g.spec.Model.Weights)
		if g.spec.Role.Consumes() {
			pool.Decode = append(pool.Decode, g.names...)
		}
		if !g.spec.Role.Produces() {
			continue
		}
		pool.Prefill = append(pool.Prefill, g.names...)
		sum := sha256.Sum256([]byte(g.key))
		pool.ID = cmp.Or(pool.ID, hex.EncodeToString(sum[:6]))
		for _, consumer := range members {
			if consumer.spec.Role.Consumes() {
				pool.warn(judge(g.spec, consumer.spec).mismatches(doubted, unlinked))
			}
		}
	}
	slices.Sort(pool.Prefill)
	slices.Sort(pool.Decode)
	return pool
}

func (p *Pool) warn(reasons []engine.Mismatch) {
	for _, r := range reasons {
		if !slices.Contains(p.Warnings, r) {
			p.Warnings = append(p.Warnings, r)
		}
	}
}

// explain says why a group is in no pool, by the commonest spec that it fails with, or else by what keeps
// it out of the first pool. One of its own revision is preferred, as that is the partner it was meant to have.
func explain(g *specGroup, groups []*specGroup, pools []*growingPool) []Unpaired {
	u := Unpaired{Role: g.spec.Role, Model: g.spec.Model.Name, Revision: g.spec.Model.Revision, Weights: g.spec.Model.Weights}
	for _, other := range groups {
		sameRevision := other.spec.Model.Revision == u.Revision
		if u.Against != "" && !sameRevision {
			continue
		}
		if reasons := failuresBetween(g.spec, other.spec); reasons != nil {
			u.Against, u.Reasons = other.names[0], reasons
			if sameRevision {
				break
			}
		}
	}
	if u.Against == "" && len(pools) > 0 {
		with, reasons := g.clash(pools[0].members)
		u.Against, u.Reasons = with.names[0], reasons
	}
	if u.Against == "" {
		lacking := engine.Prefill
		if u.Role == engine.Prefill {
			lacking = engine.Decode
		}
		u.Reasons = []engine.Mismatch{{Code: NoPartner, Detail: fmt.Sprintf("model %s has no ready %s engine", show(u.Model), lacking)}}
	}
	unpaired := make([]Unpaired, len(g.names))
	for i, name := range g.names {
		u.Name = name
		unpaired[i] = u
	}
	return unpaired
}
