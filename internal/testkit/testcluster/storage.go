package testcluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/etcdutl/v3/snapshot"
	"go.uber.org/zap"
)

const (
	// etcdctlVariable names the etcdctl that restores snapshots for an etcd too
	// old to read what the etcdutl in go.mod writes.
	etcdctlVariable = "KVREGISTRY_TEST_ETCDCTL"
	filler          = "/filler/"
)

// Wipe kills every member and deletes its data. StartEtcd starts an empty cluster.
func (c *Cluster) Wipe() error {
	c.KillEtcd()
	var errs []error
	for _, m := range c.Members {
		errs = append(errs, os.RemoveAll(m.dir))
	}
	return errors.Join(errs...)
}

// Save takes a snapshot, and returns its path.
func (c *Cluster) Save(ctx context.Context) (string, error) {
	leader, err := c.Leader(ctx)
	if err != nil {
		return "", err
	}
	f, err := os.CreateTemp(c.Dir, "snapshot-")
	if err != nil {
		return "", err
	}
	_ = f.Close()
	if _, err := snapshot.NewV3(zap.NewNop()).Save(ctx, c.ClientConfig(leader), f.Name()); err != nil {
		return "", fmt.Errorf("saving a snapshot: %w", err)
	}
	return f.Name(), nil
}

// Restore wipes every member, and gives it the snapshot as `etcdutl snapshot
// restore` does, with no revision bump. StartEtcd starts them.
func (c *Cluster) Restore(path string) error {
	if err := c.Wipe(); err != nil {
		return err
	}
	for _, m := range c.Members {
		if err := c.restore(m, path); err != nil {
			return fmt.Errorf("restoring %s: %w", m.Name, err)
		}
	}
	return nil
}

func (c *Cluster) restore(m *Member, path string) error {
	etcdctl := os.Getenv(etcdctlVariable)
	if etcdctl == "" {
		return snapshot.NewV3(zap.NewNop()).Restore(snapshot.RestoreConfig{
			SnapshotPath: path, Name: m.Name, OutputDataDir: m.dir,
			PeerURLs: []string{m.peerURL}, InitialCluster: c.initialCluster(), InitialClusterToken: "etcd-cluster",
		})
	}
	out, err := exec.Command(etcdctl, "snapshot", "restore", path, "--name", m.Name, "--data-dir", m.dir,
		"--initial-advertise-peer-urls", m.peerURL, "--initial-cluster", c.initialCluster()).CombinedOutput()
	if err != nil {
		return fmt.Errorf("%w\n%s", err, out)
	}
	return nil
}

// Compact discards all history.
func (c *Cluster) Compact(ctx context.Context) error {
	return c.onLeader(ctx, "compacting", func(etcd *clientv3.Client) error {
		now, err := etcd.Get(ctx, "health")
		if err == nil {
			_, err = etcd.Compact(ctx, now.Header.Revision, clientv3.WithCompactPhysical())
		}
		if errors.Is(err, rpctypes.ErrCompacted) {
			return nil
		}
		return err
	})
}

// FillQuota writes outside the registry's prefix until etcd raises NOSPACE.
// Give the members a small --quota-backend-bytes.
func (c *Cluster) FillQuota(ctx context.Context) error {
	value := strings.Repeat("x", 512<<10)
	return c.onLeader(ctx, "filling the quota", func(etcd *clientv3.Client) error {
		for i := 0; ; i++ {
			if _, err := etcd.Put(ctx, fmt.Sprint(filler, i), value); errors.Is(err, rpctypes.ErrNoSpace) {
				return nil
			} else if err != nil {
				return err
			}
		}
	})
}

// DeleteFiller deletes what FillQuota wrote, which gives no space back yet.
func (c *Cluster) DeleteFiller(ctx context.Context) error {
	return c.onLeader(ctx, "deleting the filler", func(etcd *clientv3.Client) error {
		_, err := etcd.Delete(ctx, filler, clientv3.WithPrefix())
		return err
	})
}

// FreeQuota does what an operator does: delete, compact, defragment and disarm.
func (c *Cluster) FreeQuota(ctx context.Context) error {
	if err := c.DeleteFiller(ctx); err != nil {
		return err
	}
	if err := c.Compact(ctx); err != nil {
		return err
	}
	for _, m := range c.Members {
		// A follower compacts in its own time.
		if err := m.Until(ctx, func(context.Context) error { return m.shrink(ctx) }); err != nil {
			return err
		}
	}
	return c.onLeader(ctx, "clearing the alarm", func(etcd *clientv3.Client) error {
		_, err := etcd.AlarmDisarm(ctx, &clientv3.AlarmMember{})
		return err
	})
}

func (m *Member) shrink(ctx context.Context) error {
	before, err := m.Client.Status(ctx, m.Addr)
	if err != nil {
		return err
	}
	m.fullSize = max(m.fullSize, before.DbSize)
	if _, err := m.Client.Defragment(ctx, m.Addr); err != nil {
		return err
	}
	after, err := m.Client.Status(ctx, m.Addr)
	if err == nil && after.DbSize > m.fullSize/2 {
		err = fmt.Errorf("%s still takes %d bytes of %d", m.Name, after.DbSize, m.fullSize)
	}
	return err
}

// onLeader tries again when an election gets in the way.
func (c *Cluster) onLeader(ctx context.Context, doing string, do func(*clientv3.Client) error) (err error) {
	for range 5 {
		var leader *Member
		leader, err = c.Leader(ctx)
		if err != nil {
			break
		}
		err = do(leader.Client)
		if err == nil {
			return nil
		}
	}
	return fmt.Errorf("%s: %w", doing, err)
}
