package plan

import (
	"cmp"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// Conflict is something that only one engine can have, and that several live engines claim.
type Conflict struct {
	// Kind says what is claimed.
	Kind string `json:"kind" jsonschema:"enum=engine_id,enum=bootstrap,enum=worker_address"`
	// Value is the id, or the canonical host and port.
	Value string `json:"value"`
	// Engines are sorted names.
	Engines []string `json:"engines"`
}

// String describes the conflict, naming at most four engines.
func (c Conflict) String() string {
	const most = 4
	names := strings.Join(c.Engines[:min(len(c.Engines), most)], ", ")
	if len(c.Engines) > most {
		names += " and " + strconv.Itoa(len(c.Engines)-most) + " more"
	}
	return names + " each claim the " + strings.ReplaceAll(c.Kind, "_", " ") + " " + c.Value
}

// Conflicts returns what the engines of one namespace claim twice, by kind and value. Down engines
// claim nothing. It reads each summary once, so of the workers it sees the first of each DP rank.
// Endpoints are left out, as the registry itself gives each to one engine.
func Conflicts(engines []*engine.Summary) []Conflict {
	claimants := map[claim][]string{}
	for _, e := range engines {
		if e.State == engine.Down {
			continue
		}
		for _, c := range claimsOf(e) {
			if names := claimants[c]; len(names) == 0 || names[len(names)-1] != e.Name {
				claimants[c] = append(names, e.Name)
			}
		}
	}
	conflicts := []Conflict{}
	for c, names := range claimants {
		if len(names) > 1 {
			slices.Sort(names)
			conflicts = append(conflicts, Conflict{c.kind, c.value, names})
		}
	}
	slices.SortFunc(conflicts, func(a, b Conflict) int {
		return cmp.Or(strings.Compare(a.Kind, b.Kind), strings.Compare(a.Value, b.Value), slices.Compare(a.Engines, b.Engines))
	})
	return conflicts
}

type claim struct {
	kind, value string
	// dpOffset keeps apart the parts of one server, which rightly share its bootstrap server.
	dpOffset int
}

func claimsOf(e *engine.Summary) (claims []claim) {
	address := func(host string, port int) string {
		return net.JoinHostPort(engine.CanonicalHost(host), strconv.Itoa(port))
	}
	if b := e.Bootstrap; b != nil && e.Role.Produces() {
		claims = append(claims, claim{"bootstrap", address(b.Host, b.Port), e.Parallel.DPOffset})
	}
	for _, replica := range e.Replicas {
		if replica.EngineID != "" {
			claims = append(claims, claim{kind: "engine_id", value: replica.EngineID})
		}
		for _, port := range replica.Ports {
			claims = append(claims, claim{kind: "worker_address", value: address(replica.Host, port)})
		}
	}
	for i := range e.Nodes {
		for _, at := range e.Nodes[i].SideChannels {
			claims = append(claims, claim{kind: "worker_address", value: address(at.Host, at.Port)})
		}
	}
	return claims
}

// checkEngineIDs is for the connectors that assert that a peer's id is not their own.
func (p *pair) checkEngineIDs(producer, consumer *engine.Summary) {
	asserts := p.usesNIXL() || p.usesAscend()
	if !asserts || producer.Name == consumer.Name {
		return
	}
	own := make(map[string]bool, len(consumer.Replicas))
	for _, replica := range consumer.Replicas {
		own[replica.EngineID] = true
	}
	for _, replica := range producer.Replicas {
		if id := replica.EngineID; id != "" && own[id] {
			p.fail(EngineIDConflict, subject{"engine_id", id, id}, "%s refuses a peer with its own id", p.name)
			return
		}
	}
}

// LoopbackHost returns a loopback host that the engine gives routers or peers to dial, or "".
func LoopbackHost(e *engine.Summary) string {
	hosts := e.ListenHosts()
	for i := range e.Nodes {
		for _, at := range e.Nodes[i].SideChannels {
			hosts = append(hosts, at.Host)
		}
	}
	if i := slices.IndexFunc(hosts, engine.IsLoopback); i >= 0 {
		return hosts[i]
	}
	return ""
}

// IsElsewhere reports whether peer is known to run on another machine than e, at least in part.
func IsElsewhere(peer, e *engine.Summary) bool {
	if len(e.Nodes) == 0 {
		return false
	}
	here := &e.Nodes[0]
	if len(peer.Nodes) == 0 { // A name may be one more of this machine's.
		return slices.ContainsFunc(peer.ListenHosts(), func(host string) bool {
			return net.ParseIP(host) != nil && !engine.IsLoopback(host) && !slices.Contains(here.Addresses, host)
		})
	}
	// Containers that share a machine's network may have names of their own.
	return slices.ContainsFunc(peer.Nodes, func(n engine.Node) bool {
		return n.Name != here.Name && !slices.Equal(n.Addresses, here.Addresses)
	})
}

// checkLoopback is only a doubt, since a connector may not dial that side, and the router may be on its machine.
func (p *pair) checkLoopback(producer, consumer *engine.Summary) {
	for _, sides := range [][2]*engine.Summary{{producer, consumer}, {consumer, producer}} {
		if e, peer := sides[0], sides[1]; IsElsewhere(peer, e) && LoopbackHost(e) != "" {
			detail := fmt.Sprintf("%s is at %s, which %s on another machine cannot dial", e.Name, LoopbackHost(e), peer.Name)
			p.findings = append(p.findings, finding{engine.Mismatch{Code: LoopbackAddress, Detail: detail}, doubted})
		}
	}
}
