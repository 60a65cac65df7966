package view

import (
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// notes is what the leases of one boot say of it, apart from its ranks.
// It does not depend on their order, so that all replicas agree.
type notes struct {
	// described is set if some lease is not provisional.
	described     bool
	unready       bool
	unreadyReason string
	warnings      []string
	nodes         []engine.Node
	// Unreachable has the entries of all leases, in no order.
	Unreachable []engine.Unreachable
	// idleForDrain has an entry for each lease that watches the engine's work.
	idleForDrain []time.Time
}

func (n *notes) add(l *store.LeaseRecord) {
	n.described = n.described || !l.Provisional
	if !l.Ready {
		n.unready, n.unreadyReason = true, max(n.unreadyReason, l.UnreadyReason)
	}
	n.warnings = append(n.warnings, l.Warnings...)
	n.Unreachable = append(n.Unreachable, l.Unreachable...)
	if l.Node != nil {
		n.nodes = append(n.nodes, *l.Node)
	}
	if l.WatchesWork {
		n.idleForDrain = append(n.idleForDrain, l.IdleForDrain)
	}
}

func (n *notes) shownWarnings() []string {
	distinct := Distinct(slices.Clone(n.warnings))
	return distinct[:min(len(distinct), engine.MaxWarnings)]
}

// work is idle only once every watching lease has said so for this very drain.
// What one said before it may be out of date.
func (n *notes) work(drainingSince time.Time) engine.Work {
	switch {
	case drainingSince.IsZero() || len(n.idleForDrain) == 0:
		return ""
	case slices.ContainsFunc(n.idleForDrain, func(t time.Time) bool { return !t.Equal(drainingSince) }):
		return engine.Busy
	default:
		return engine.Idle
	}
}
