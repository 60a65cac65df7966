package client

import (
	"net/url"
	"strconv"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// Filter selects engines by what a boot never changes. Empty fields select all.
type Filter struct {
	// Role also selects the engines whose role is engine.Both.
	Role   engine.Role
	Model  string
	Labels map[string]string
	// Revision is the model's.
	Revision string
}

func (f Filter) values() url.Values {
	v := nonEmpty("role", string(f.Role), "model", f.Model, "revision", f.Revision)
	for key, value := range f.Labels {
		v.Add("label", key+"="+value)
	}
	return v
}

// ListQuery selects the engines of a list.
type ListQuery struct {
	Filter
	// State is one state, or "all". Empty means all but down.
	State    engine.State
	EngineID string
	// Host is the host of a worker.
	Host string
	// Address is the host:port of an endpoint, a bootstrap server or a worker.
	Address string
	// PairsWith names an engine, and selects the ready ones that can pair with it.
	PairsWith string
	// BootID selects the engines whose current boot has that id.
	BootID string
}

func (q ListQuery) values() url.Values {
	return addNonEmpty(q.Filter.values(),
		"state", string(q.State), "boot_id", q.BootID, "engine_id", q.EngineID, "host", q.Host, "address", q.Address, "pairs_with", q.PairsWith)
}

// Axis is an optional rank on one axis. The zero value is "not given". It is not
// a pointer, so that queries can be compared and cost no allocation.
type Axis struct {
	rank  int
	given bool
}

// At returns the given rank as an Axis.
func At(rank int) Axis { return Axis{rank, true} }

func (a Axis) text() string {
	if !a.given {
		return ""
	}
	return strconv.Itoa(a.rank)
}

// Conditions qualify a lookup or a handshake.
type Conditions struct {
	// BootID and Version pin the engine looked up. Another boot is
	// engine.CodeSuperseded, another version engine.CodeVersionChanged.
	BootID, Version string
	// Wait, at most 60 s, blocks while the engine is unknown, down or incomplete.
	Wait time.Duration
}

func (c Conditions) values() url.Values {
	v := nonEmpty("boot_id", c.BootID, "version", c.Version)
	if c.Wait != 0 {
		v.Set("wait", c.Wait.String())
	}
	return v
}

// LookupQuery asks for an engine's workers. Each axis is an optional filter.
type LookupQuery struct {
	Name            string
	DP, PP, TP, PCP Axis
	// Lean leaves the Replicas and Hosts of the answer's engine empty. A wide engine has thousands.
	Lean bool
	Conditions
}

func (q LookupQuery) values() url.Values {
	return addNonEmpty(q.Conditions.values(),
		"dp", q.DP.text(), "pp", q.PP.text(), "tp", q.TP.text(), "pcp", q.PCP.text(), "lean", strconv.FormatBool(q.Lean))
}

// HandshakeQuery asks for one worker's peers.
type HandshakeQuery struct {
	// Producer and Consumer name the engines. The peer's name is left empty when
	// PeerEngineID is given.
	Producer, Consumer string
	// ForProducer says that the producer asks, as in push connectors.
	ForProducer bool
	// PP, TP and PCP are the asker's rank.
	PP, TP, PCP int
	// PeerDP is the peer's DP rank, and is required when it has several. It has
	// nothing to do with the asker's own.
	PeerDP Axis
	// PeerEngineID stands for the peer's name and DP rank.
	PeerEngineID string
	// Lean is that of a LookupQuery.
	Lean bool
	Conditions
}

func (q HandshakeQuery) values() url.Values {
	asker, peerDP := "consumer", "producer_dp"
	if q.ForProducer {
		asker, peerDP = "producer", "consumer_dp"
	}
	return addNonEmpty(q.Conditions.values(),
		"producer", q.Producer, "consumer", q.Consumer, "for", asker, peerDP, q.PeerDP.text(), "peer_engine_id", q.PeerEngineID,
		"pp", strconv.Itoa(q.PP), "tp", strconv.Itoa(q.TP), "pcp", strconv.Itoa(q.PCP), "lean", strconv.FormatBool(q.Lean))
}

func nonEmpty(pairs ...string) url.Values { return addNonEmpty(url.Values{}, pairs...) }

func addNonEmpty(v url.Values, pairs ...string) url.Values {
	for i := 0; i < len(pairs); i += 2 {
		if pairs[i+1] != "" {
			v.Set(pairs[i], pairs[i+1])
		}
	}
	return v
}
