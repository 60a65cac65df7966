package diagnose

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// cuts has, by peer and then by the engine that says so, why a ready engine cannot reach a ready peer.
type cuts map[string]map[string]string

func cutsOf(boots map[string]*view.Boot) cuts {
	found := cuts{}
	for name, b := range boots {
		for _, u := range b.Unreachable {
			peer := boots[u.Name]
			if b.Summary.State != engine.Ready || peer == nil || peer.Summary.BootID != u.BootID || peer.Summary.State != engine.Ready {
				continue
			}
			if found[u.Name] == nil {
				found[u.Name] = map[string]string{}
			}
			found[u.Name][name] = max(found[u.Name][name], u.Detail) // The order of an engine's leases must not matter.
		}
	}
	return found
}

func (c cuts) between(a, b string) bool {
	_, there := c[a][b]
	_, back := c[b][a]
	return there || back
}

// stops reports whether no pair of the pool can connect.
func (c cuts) stops(pool *plan.Pool) bool {
	for _, producer := range pool.Prefill {
		if slices.ContainsFunc(pool.Decode, func(consumer string) bool { return !c.between(producer, consumer) }) {
			return false
		}
	}
	return true
}

// ofUnreachable gives one finding for all the peers that the same engines cannot reach.
func ofUnreachable(pools plan.Pools, boots map[string]*view.Boot) (findings []engine.Finding) {
	c := cutsOf(boots)
	if len(c) == 0 {
		return nil
	}
	serving := map[string]bool{}
	for i := range pools.Pools {
		serving[pools.Pools[i].Model] = serving[pools.Pools[i].Model] || !c.stops(&pools.Pools[i])
	}
	peersOf := map[string][]string{}
	for _, peer := range slices.Sorted(maps.Keys(c)) {
		askers := strings.Join(slices.Sorted(maps.Keys(c[peer])), " ")
		peersOf[askers] = append(peersOf[askers], peer)
	}
	for joined, peers := range peersOf {
		askers := strings.Fields(joined)
		asker, peer := &boots[askers[0]].Summary, &boots[peers[0]].Summary
		f := engine.Finding{
			Code: peerUnreachable, Severity: engine.SeverityWarning, Engines: view.Distinct(slices.Concat(askers, peers)),
			Producer: peer.Name, Consumer: asker.Name,
			Detail: fmt.Sprintf("%s cannot reach %s", FirstFew(askers, len(askers)), FirstFew(peers, len(peers))),
			Advice: "Check the transfer network between their machines, and its firewall. Until then, drain the side that is cut off.",
		}
		if detail := c[peer.Name][asker.Name]; detail != "" {
			f.Detail += ": " + detail
		}
		if !asker.Role.Consumes() || !peer.Role.Produces() {
			f.Producer, f.Consumer = f.Consumer, f.Producer
		}
		if serves, hasPool := serving[peer.Model.Name]; hasPool && !serves {
			f.Severity, f.Model = engine.SeverityCritical, peer.Model.Name
		}
		findings = append(findings, f)
	}
	return findings
}
