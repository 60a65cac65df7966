package routers

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// The labels by which a feed knows its own workers again. The router keeps them,
// so a feed needs no state of its own.
const (
	labelOwner = "kvregistry_owner"
	labelBoots = "kvregistry_boots"
	// labelFilter tells apart the feeds that share an owner.
	labelFilter = "kvregistry_filter"
)

const (
	// maxLabelBytes is the longest value that SMG takes.
	maxLabelBytes = 4096
	// namedBoots is how many boots fit in a label, whatever their names.
	namedBoots = 7
)

// Target is one worker of a router: an endpoint, and the engines behind it.
type Target struct {
	URL       string
	Role      engine.Role
	Connector engine.Connector
	// BootstrapPort and EngineID are zero where the engine has none, or several ids.
	BootstrapPort int
	EngineID      string
	Labels        map[string]string
	// Boots has one entry, or one per engine that shares the endpoint, by DP offset.
	Boots Boots
	// Spec is that of the first engine. It is nil for a worker known only from the router.
	Spec *engine.Spec
	// Pool is the label that keeps pools apart in the router. It is empty unless the feed labels pools.
	Pool string
}

// Boot is one life of a named engine.
type Boot struct {
	Name, ID   string
	Generation int64
}

// Boots are the boots behind one Target.
type Boots []Boot

// String is the value of labelBoots. It names every boot if they fit.
func (bs Boots) String() string {
	if label := bs.join(); len(label) <= maxLabelBytes {
		return label
	}
	return bs.folded().join()
}

// folded replaces all but the first boots of a long list by one that has their count
// as its name and their digest as its id. Folding again changes nothing.
func (bs Boots) folded() Boots {
	if len(bs) <= namedBoots+1 {
		return bs
	}
	rest := bs[namedBoots:]
	var identities []string
	for _, b := range rest {
		identities = append(identities, b.Name, b.ID)
	}
	return append(slices.Clone(bs[:namedBoots]), Boot{"+" + strconv.Itoa(len(rest)), digest(identities), rest.newest()})
}

func (bs Boots) firstID() string {
	if len(bs) == 0 {
		return ""
	}
	return bs[0].ID
}

func (bs Boots) join() string {
	parts := make([]string, len(bs))
	for i, b := range bs {
		parts[i] = fmt.Sprintf("%s/%s/%d", b.Name, b.ID, b.Generation)
	}
	return strings.Join(parts, ",")
}

// parseBoots gives nil for a label that no feed wrote.
func parseBoots(label string) Boots {
	var bs Boots
	for part := range strings.SplitSeq(label, ",") {
		fields := strings.Split(part, "/")
		generation, err := strconv.ParseInt(fields[len(fields)-1], 10, 64)
		if len(fields) != 3 || err != nil {
			return nil
		}
		bs = append(bs, Boot{fields[0], fields[1], generation})
	}
	return bs
}

// same ignores generations, which may rise when etcd has lost its data.
func (bs Boots) same(other Boots) bool {
	return slices.EqualFunc(bs.folded(), other.folded(), func(a, b Boot) bool { return a.Name == b.Name && a.ID == b.ID })
}

func (bs Boots) newest() (generation int64) {
	for _, b := range bs {
		generation = max(generation, b.Generation)
	}
	return generation
}

// dpSpan is a half-open range of a server's DP ranks.
type dpSpan struct{ from, to int }

func spanOf(s engine.Summary) dpSpan {
	return dpSpan{s.Parallel.DPOffset, s.Parallel.DPOffset + max(s.Parallel.DP, 1)}
}

func (a dpSpan) union(b dpSpan) dpSpan { return dpSpan{min(a.from, b.from), max(a.to, b.to)} }

// grouping turns engines into targets. No engine says how many others share its
// endpoint, so this remembers the widest DP range seen with each live boot. A server
// that has lost a DP engine is then not taken for a complete, smaller one.
type grouping struct{ widest map[Boot]dpSpan }

// ready returns the endpoints whose engines are all there and ready, by canonical endpoint.
func (g *grouping) ready(live []engine.Summary) map[string]Target {
	groups := map[string][]engine.Summary{}
	for _, s := range live {
		if hasItsEndpoint(&s) {
			key := engine.CanonicalEndpoint(s.Endpoint)
			groups[key] = append(groups[key], s)
		}
	}
	targets, widest := map[string]Target{}, map[Boot]dpSpan{}
	for key, group := range groups {
		slices.SortFunc(group, func(a, b engine.Summary) int {
			return cmp.Or(cmp.Compare(a.Parallel.DPOffset, b.Parallel.DPOffset), cmp.Compare(b.Generation, a.Generation))
		})
		// Of two boots with one DP offset, only the later one can be listening.
		group = slices.CompactFunc(group, func(a, b engine.Summary) bool { return a.Parallel.DPOffset == b.Parallel.DPOffset })
		needed := spanOf(group[0])
		for _, s := range group {
			needed = needed.union(spanOf(s)).union(cmp.Or(g.widest[Boot{Name: s.Name, ID: s.BootID}], needed))
		}
		for _, s := range group {
			widest[Boot{Name: s.Name, ID: s.BootID}] = needed
		}
		if allReady(group, needed) {
			targets[key] = targetOf(group)
		}
	}
	g.widest = widest
	return targets
}

// hasItsEndpoint is false for an engine that has lost its endpoint to another, or has not claimed it yet.
func hasItsEndpoint(s *engine.Summary) bool {
	return s.Endpoint != "" && !s.EndpointTaken() && !s.Provisional
}

func allReady(group []engine.Summary, needed dpSpan) bool {
	next := needed.from
	for _, s := range group {
		if s.State != engine.Ready || spanOf(s).from > next {
			return false
		}
		next = max(next, spanOf(s).to)
	}
	return next >= needed.to
}

func targetOf(group []engine.Summary) Target {
	first := group[0]
	t := Target{URL: strings.TrimRight(first.Endpoint, "/"), Role: first.Role, Connector: first.Connector, Labels: first.Labels, Spec: &first.Spec}
	if first.Bootstrap != nil {
		t.BootstrapPort = first.Bootstrap.Port
	}
	if len(group) == 1 && len(first.Replicas) == 1 {
		t.EngineID = first.Replicas[0].EngineID
	}
	for _, s := range group {
		t.Boots = append(t.Boots, Boot{s.Name, s.BootID, s.Generation})
	}
	return t
}
