package lease_test

import (
	"errors"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/lease"
)

func open(t *testing.T) *lease.Leases {
	t.Helper()
	t.Parallel()
	conn, err := etcd.Embed(t.Context(), etcd.EmbedOptions{Dir: t.TempDir()})
	testkit.Check(t, err)
	t.Cleanup(conn.Close)
	leases := lease.New(conn.Lease, func(time.Duration) {})
	t.Cleanup(leases.Close)
	return leases
}

// Stored leases are found by this id, so it can never change. The value is
// from `printf default/secret | sha256sum`, its first 64 bits shifted right by one.
func TestDeriveIsPartOfTheStoredFormat(t *testing.T) {
	if id := lease.Derive("default", "secret"); id != 0x7dcb32729937bb0a || id == lease.Derive("other", "secret") {
		t.Errorf("got %#x", id)
	}
}

func TestARepeatedGrantKeepsTheFirstTTL(t *testing.T) {
	leases := open(t)
	for _, asked := range []int{60, 5} {
		if ttl, err := leases.Grant(t.Context(), 1, asked); ttl != 60 || err != nil {
			t.Errorf("asking for %d s gave %d s, %v", asked, ttl, err)
		}
	}
	if left, err := leases.Remaining(t.Context(), 1); left < 6 || left > 60 || err != nil {
		t.Errorf("%d s remain, %v", left, err)
	}
}

func TestARevokedLeaseIsNotFoundAndCanBeRevokedAgain(t *testing.T) {
	leases := open(t)
	_, err := leases.Grant(t.Context(), 1, 60)
	testkit.Check(t, errors.Join(err, leases.Revoke(t.Context(), 1), leases.Revoke(t.Context(), 1)))
	if _, err := leases.Renew(t.Context(), 1, 2); !errors.Is(err, lease.ErrNotFound) {
		t.Errorf("a renewal got %v", err)
	}
	if left, err := leases.Remaining(t.Context(), 1); left != 0 || err != nil {
		t.Errorf("%d s remain, %v", left, err)
	}
}

func TestNothingButItsOwnerKeepsALeaseAlive(t *testing.T) {
	leases := open(t)
	_, err := leases.Grant(t.Context(), 1, 2)
	testkit.Check(t, err)
	_, err = leases.Renew(t.Context(), 1, 2)
	testkit.Check(t, err)
	testkit.Eventually(t, "the lease runs out", func() bool {
		left, err := leases.Remaining(t.Context(), 1)
		return left == 0 && err == nil
	})
}

func TestConcurrentRenewalsEachGetTheirOwnAnswer(t *testing.T) {
	leases := open(t)
	var renewing errgroup.Group
	for ttl := 100; ttl < 150; ttl++ {
		_, err := leases.Grant(t.Context(), lease.ID(ttl), ttl)
		testkit.Check(t, err)
		renewing.Go(func() error {
			for range 20 {
				if got, err := leases.Renew(t.Context(), lease.ID(ttl), ttl); got != ttl {
					return errors.Join(errors.New("a renewal got another lease's TTL"), err)
				}
			}
			return nil
		})
	}
	testkit.Check(t, renewing.Wait())
}

// etcd raises a TTL to one and a half election timeouts.
func TestTheEmbeddedEtcdGrantsTheShortestTTL(t *testing.T) {
	if ttl, err := open(t).Grant(t.Context(), 1, engine.MinTTL); ttl != engine.MinTTL || err != nil {
		t.Errorf("got %d s, %v", ttl, err)
	}
}
