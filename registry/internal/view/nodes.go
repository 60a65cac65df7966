package view

import (
	"cmp"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// nodesOf lists the nodes of a live boot by rank: those of its leases, and as lost those that joined with any other rank.
func nodesOf(joined, leased []engine.Node) []engine.Node {
	nodes := slices.Clone(leased)
	present := make(map[int]bool, len(leased))
	for i := range leased {
		present[leased[i].Rank] = true
	}
	for _, node := range joined {
		if !present[node.Rank] {
			node.Lost = true
			nodes = append(nodes, node)
		}
	}
	slices.SortFunc(nodes, func(a, b engine.Node) int {
		return cmp.Or(cmp.Compare(a.Rank, b.Rank), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Port, b.Port),
			slices.Compare(a.Addresses, b.Addresses))
	})
	return slices.CompactFunc(nodes, engine.Node.Equal)
}

// lostReason names the first lost node.
func lostReason(lost []string) string {
	if len(lost) > 1 {
		return "lost node " + lost[0] + " and others"
	}
	return "lost node " + lost[0]
}
