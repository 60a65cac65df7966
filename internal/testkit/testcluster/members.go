package testcluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/kvregistry/kvregistry/internal/retry"
)

// StartEtcd starts or thaws the members that need it, and returns once each
// answers a linearizable read.
func (c *Cluster) StartEtcd(ctx context.Context) error {
	for _, m := range c.Members {
		if err := m.Start(); err != nil {
			return err
		}
	}
	for _, m := range c.Members {
		if err := m.Until(ctx, func(ctx context.Context) error {
			if _, err := m.Client.Get(ctx, "health"); !errors.Is(err, rpctypes.ErrUserEmpty) {
				return err
			}
			return nil // The member is up, and wants a password.
		}); err != nil {
			return err
		}
	}
	return nil
}

// KillEtcd kills every member.
func (c *Cluster) KillEtcd() {
	// Frozen first, so that no survivor sees the others go.
	c.FreezeEtcd()
	for _, m := range c.Members {
		m.Kill()
	}
}

// FreezeEtcd sends every member SIGSTOP.
func (c *Cluster) FreezeEtcd() {
	for _, m := range c.Members {
		m.Freeze()
	}
}

// Leader waits for a running member that leads a quorum.
func (c *Cluster) Leader(ctx context.Context) (*Member, error) {
	for {
		for _, m := range c.Members {
			if m.Running() && m.leads(ctx) {
				return m, nil
			}
		}
		if !retry.Sleep(ctx, 50*time.Millisecond) {
			return nil, fmt.Errorf("waiting for etcd to have a leader: %w", ctx.Err())
		}
	}
}

func (m *Member) leads(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	status, err := m.Client.Status(ctx, m.Addr)
	if err != nil || status.Leader != status.Header.MemberId {
		return false
	}
	_, err = m.Client.Get(ctx, "health")
	return err == nil
}

// Isolate drops raft's traffic between m and the other members, both ways,
// until Heal. Clients still reach m.
func (c *Cluster) Isolate(m *Member) {
	m.inbound.BlackHole()
	for _, other := range c.Members {
		other.inbound.BlackHolePeer(m.peerURL)
	}
}

// Heal restores every link, between members and from replicas.
func (c *Cluster) Heal() {
	for _, m := range c.Members {
		if m.inbound != nil {
			m.inbound.Heal()
		}
	}
	for _, r := range c.Replicas {
		for _, link := range r.Links {
			link.Heal()
		}
	}
}
