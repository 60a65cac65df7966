package stock

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/probe"
)

const (
	// DefaultBootstrapPort is where every kind's bootstrap server listens unless told otherwise.
	DefaultBootstrapPort = 8998
	// RankPort is what the connectors with a bootstrap server call a rank's port.
	RankPort = "zmq"
)

// Bootstrap is the protocol of a kind's bootstrap server, from which the agent mirrors a producer's ranks.
type Bootstrap struct {
	// Name is the value of --mirror.
	Name string
	// Connectors are those whose producers run such a server, the usual one first.
	Connectors []engine.Connector
	// TellsSizes says that a Reading has the engine's sizes once all ranks are there.
	TellsSizes bool
	NewReader  func(at probe.Server) RankReader
}

// Reading is what a bootstrap server knows at one moment.
type Reading struct {
	// Parallel and KV are zero where the server does not tell, or not yet.
	Parallel engine.Parallel
	KV       engine.KV
	// Workers are the ranks that have registered so far, in rank order.
	Workers []engine.Worker
}

// A RankReader follows one bootstrap server. It is not safe for concurrent use.
type RankReader interface {
	// Read fails when the server cannot be reached or understood. A server that is still waiting for ranks is no error.
	Read(ctx context.Context) (Reading, error)
}

// NoBootstrapServer is the error for a reply that the named protocol does not have.
func NoBootstrapServer(name string, at probe.Server, status int, body []byte) error {
	return fmt.Errorf("%s is not a bootstrap server of the kind %s: it answered %d %.80q", at.Base, name, status, body)
}

// BootstrapNamed returns the protocol that a value of --mirror names.
func (kinds Kinds) BootstrapNamed(name string) (*Bootstrap, error) {
	var names []string
	for _, k := range kinds {
		if strings.EqualFold(strings.TrimSpace(name), k.Bootstrap().Name) {
			return k.Bootstrap(), nil
		}
		names = append(names, k.Bootstrap().Name)
	}
	return nil, fmt.Errorf("the mirror is %q: want %s", name, strings.Join(names, " or "))
}

// BootstrapOf returns the protocol of the server that a connector's producers run, or nil if they run none.
func (kinds Kinds) BootstrapOf(c engine.Connector) *Bootstrap {
	for _, k := range kinds {
		if slices.Contains(k.Bootstrap().Connectors, c) {
			return k.Bootstrap()
		}
	}
	return nil
}
