package engine

import (
	"slices"
	"strings"
)

// MaxNodeAddresses is how many addresses a node may give.
const MaxNodeAddresses = 64

// MaxSideChannels is how many side channels a node may give.
const MaxSideChannels = 256

// LabelSuperseded marks an entry that only stands for a superseded engine that runs on. Its value is that engine's name.
const LabelSuperseded = "kvregistry/superseded"

const maxNodeRank = 1023

// Node is one machine that a boot runs on.
type Node struct {
	// Name is what operators call the machine, usually its host name.
	Name string `json:"name" jsonschema:"minLength=1,maxLength=253"`
	// Rank tells the nodes of one boot apart. Once a node has joined, the boot needs a lease of that rank.
	Rank int `json:"rank,omitzero" jsonschema:"minimum=0,maximum=1023"`
	// Addresses are those of all the machine's networks.
	Addresses []string `json:"addresses,omitempty" schema:"Host" jsonschema:"maxItems=64"`
	// Port is where the node's agent accepts connections, so that the boot's other nodes can tell that it lives.
	Port int `json:"port,omitzero" jsonschema:"minimum=0,maximum=65535"`
	// SideChannels are where the engine's NIXL ranks listen on this node.
	SideChannels []HostPort `json:"side_channels,omitempty" jsonschema:"maxItems=256"`
	// Lost is set in a summary while the boot lives and the node has no lease.
	Lost bool `json:"lost,omitzero"`
}

// Hosts returns the node's name and addresses.
func (n *Node) Hosts() []string { return append([]string{n.Name}, n.Addresses...) }

// Equal reports whether two nodes are alike in every field.
func (n Node) Equal(other Node) bool {
	return n.Name == other.Name && n.Rank == other.Rank && n.Port == other.Port && n.Lost == other.Lost &&
		slices.Equal(n.Addresses, other.Addresses) && slices.Equal(n.SideChannels, other.SideChannels)
}

func (n *Node) normalize() (err error) {
	n.Name, n.Lost = CanonicalHost(strings.TrimSpace(n.Name)), false
	switch {
	case n.Name == "":
		return Errorf(CodeInvalid, "node.name is absent: want the machine's name")
	case len(n.Addresses) > MaxNodeAddresses:
		return Errorf(CodeInvalid, "node.addresses has %d entries: want at most %d", len(n.Addresses), MaxNodeAddresses)
	case len(n.SideChannels) > MaxSideChannels:
		return Errorf(CodeInvalid, "node.side_channels has %d entries: want at most %d", len(n.SideChannels), MaxSideChannels)
	}
	for i := 0; i < len(n.Addresses) && err == nil; i++ {
		n.Addresses[i], err = parseHost("an entry of node.addresses", n.Addresses[i])
	}
	n.Addresses = canonicalHosts(n.Addresses)
	for i := 0; i < len(n.SideChannels) && err == nil; i++ {
		at := &n.SideChannels[i]
		at.Host, err = parseHost("a host in node.side_channels", at.Host)
		err = firstError(err, checkRange("a port in node.side_channels", at.Port, 1, maxPort))
	}
	return firstError(err, checkIdentifier("node.name", n.Name, 253),
		checkRange("node.rank", n.Rank, 0, maxNodeRank), checkRange("node.port", n.Port, 0, maxPort))
}

// LostNodes returns the names of the nodes that have no lease.
func (s *Summary) LostNodes() (names []string) {
	for i := range s.Nodes {
		if s.Nodes[i].Lost {
			names = append(names, s.Nodes[i].Name)
		}
	}
	return names
}

// ListenHosts returns the hosts at which the engine is dialled: those of its workers,
// its endpoint and its bootstrap server. They are canonical, distinct and sorted.
func (s *Summary) ListenHosts() []string {
	hosts := slices.Clone(s.Hosts)
	if at, ok := s.EndpointAddress(); ok {
		hosts = append(hosts, at.Host)
	}
	if s.Bootstrap != nil {
		hosts = append(hosts, s.Bootstrap.Host)
	}
	return canonicalHosts(hosts)
}

// AllHosts adds the names and addresses of the engine's nodes to ListenHosts. A cordon of any of them drains the engine.
func (s *Summary) AllHosts() []string {
	hosts := s.ListenHosts()
	for i := range s.Nodes {
		hosts = append(hosts, s.Nodes[i].Hosts()...)
	}
	return canonicalHosts(hosts)
}

// canonicalHosts makes hosts canonical, distinct and sorted, in place.
func canonicalHosts(hosts []string) []string {
	for i, host := range hosts {
		hosts[i] = CanonicalHost(host)
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}
