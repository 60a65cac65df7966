package chaos

import (
	"context"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/uuid"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

const (
	shortTTL = 3
	// longTTL outlasts any test, so that nobody has to renew.
	longTTL = engine.MaxTTL
	// settle gives workers on a loaded machine several heartbeats to return.
	settle  = "6s"
	rigTime = 4 * time.Minute
)

var eventually = testkit.Eventually

func TestMain(m *testing.M) {
	// These tests mostly wait, so more of them run at once than there are cores.
	_ = flag.Set("test.parallel", "8")
	os.Exit(m.Run())
}

// rig is a cluster that ends with its test.
type rig struct {
	*testcluster.Cluster
	t   *testing.T
	ctx context.Context
}

func newRig(t *testing.T, opts testcluster.Options) *rig {
	t.Helper()
	t.Parallel()
	return newSerialRig(t, opts)
}

// newSerialRig is for work that would starve the other tests' proxies, which share this process.
func newSerialRig(t *testing.T, opts testcluster.Options) *rig {
	t.Helper()
	r := &rig{t: t}
	registrytest.Binary(t)
	_, err := testkit.EtcdBinary()
	r.must(err)
	var cancel context.CancelFunc
	r.ctx, cancel = context.WithTimeout(t.Context(), rigTime)
	t.Cleanup(cancel)
	r.Cluster, err = testcluster.Start(r.ctx, opts)
	r.must(err)
	t.Cleanup(func() {
		if err := r.Crashed(); err != nil {
			t.Error(err)
		}
		for i := 0; i < len(r.Replicas) && t.Failed(); i++ {
			t.Logf("the end of replica %d's log:\n%s", i, r.Replicas[i].LogTail(25))
		}
		r.Close()
	})
	return r
}

func (r *rig) must(err error) {
	r.t.Helper()
	testkit.Check(r.t, err)
}

// replica starts one, and returns a client for it alone. Unless flags say otherwise, it settles at once.
func (r *rig) replica(flags ...string) (*testcluster.Replica, *client.Client) {
	r.t.Helper()
	replica, c := r.idleReplica(flags...)
	r.must(replica.Resume(r.ctx))
	return replica, c
}

func (r *rig) idleReplica(flags ...string) (*testcluster.Replica, *client.Client) {
	r.t.Helper()
	replica, err := r.NewReplica(registrytest.Binary(r.t), slices.Concat([]string{"--settle", "0s"}, flags)...)
	r.must(err)
	return replica, r.connect(replica.URL)
}

// replicaWithKnownWatch starts a replica that uses every member, and watches through the link returned.
func (r *rig) replicaWithKnownWatch(flags ...string) (*testcluster.Replica, *client.Client, *testkit.Proxy) {
	r.t.Helper()
	replica, c := r.idleReplica(flags...)
	replica.Cut()
	replica.Links[0].Heal()
	r.must(replica.Resume(r.ctx))
	r.publish(c, "proof-of-a-watch", newBoot(1, longTTL))
	for _, link := range replica.Links {
		link.Heal()
		eventually(r.t, "the replica uses every member", link.Connected)
	}
	return replica, c, replica.Links[0]
}

func (r *rig) connect(urls ...string) *client.Client {
	return enginetest.Connect(r.t, client.Options{Servers: urls, Timeout: 2 * testkit.WaitTimeout})
}

func newBoot(ranks, ttl int) *engine.Registration {
	boot := &engine.Registration{
		BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: ttl, Seq: 1,
		Spec: engine.Spec{Role: engine.Prefill, Model: engine.Model{Name: "stand-in"}, Parallel: engine.Parallel{TP: ranks}},
	}
	for tp := range ranks {
		boot.Workers = append(boot.Workers, engine.Worker{
			Rank: engine.Rank{TP: tp}, Host: fmt.Sprint("gpu-", tp/8, ".example"), Ports: map[string]int{"rpc": 1024 + tp},
			EngineID: boot.BootID, KVBaseAddrs: []engine.Address{engine.Address(uuid.New().ID())},
		})
	}
	return boot
}

// publish tries again while the registry is unavailable, as on a loaded machine it can be.
func (r *rig) publish(c *client.Client, name string, boot *engine.Registration) engine.Summary {
	r.t.Helper()
	var (
		registered *engine.Registered
		err        error
	)
	eventually(r.t, "the registry answers for "+name, func() bool {
		registered, err = c.Publish(r.ctx, name, boot)
		return engine.CodeOf(err) != engine.CodeUnavailable
	})
	r.must(err)
	return registered.Engine
}

// register keeps the boot published, as an engine does.
func (r *rig) register(c *client.Client, name string, boot *engine.Registration) *client.Registration {
	r.t.Helper()
	registration, err := c.Register(r.ctx, name, *boot)
	r.must(err)
	r.t.Cleanup(registration.Abandon)
	return registration
}

// lookup returns the first answer that is not marked stale.
func (r *rig) lookup(c *client.Client, name string) (found *engine.Lookup, err error) {
	r.t.Helper()
	eventually(r.t, "a fresh answer about "+name, func() bool {
		var freshness client.Freshness
		found, freshness, err = c.Lookup(r.ctx, client.LookupQuery{Name: name})
		return !freshness.Stale && engine.CodeOf(err) != engine.CodeUnavailable
	})
	return found, err
}

// expect fails unless the first fresh answer is exactly the boot's data.
func (r *rig) expect(c *client.Client, name string, boot *engine.Registration) {
	r.t.Helper()
	found, err := r.lookup(c, name)
	r.must(err)
	if !holds(found, boot) {
		r.t.Fatalf("%s is boot %s with %d workers, not the data of boot %s", name, found.Engine.BootID, len(found.Workers), boot.BootID)
	}
}

// await waits for the boot's data to be served.
func (r *rig) await(c *client.Client, name string, boot *engine.Registration) engine.Summary {
	r.t.Helper()
	var found *engine.Lookup
	eventually(r.t, name+" is served", func() bool {
		found, _ = r.lookup(c, name)
		return found != nil && holds(found, boot)
	})
	return found.Engine
}

func holds(found *engine.Lookup, boot *engine.Registration) bool {
	return found.Engine.BootID == boot.BootID && cmp.Equal(found.Workers, boot.Workers, cmp.Comparer(slices.Equal[[]byte]))
}

func (r *rig) expectCode(err error, want engine.Code) {
	r.t.Helper()
	if engine.CodeOf(err) != want {
		r.t.Fatalf("got %v, want %s", err, want)
	}
}

func (r *rig) awaitCode(c *client.Client, name string, want engine.Code) {
	r.t.Helper()
	eventually(r.t, fmt.Sprint(name, " is ", want), func() bool {
		_, err := r.lookup(c, name)
		return engine.CodeOf(err) == want
	})
}

func (r *rig) status(c *client.Client) *engine.Status {
	r.t.Helper()
	status, err := c.Status(r.ctx)
	r.must(err)
	return status
}

func (r *rig) awaitLog(replica *testcluster.Replica, text string) {
	r.t.Helper()
	eventually(r.t, "the replica logs "+text, func() bool { return strings.Contains(replica.Log(), text) })
}

func (r *rig) etcd() *clientv3.Client {
	r.t.Helper()
	leader, err := r.Leader(r.ctx)
	r.must(err)
	return leader.Client
}

// keys counts those under a part of the registry's prefix.
func (r *rig) keys(part string) int64 {
	r.t.Helper()
	resp, err := r.etcd().Get(r.ctx, "/kvregistry/"+part, clientv3.WithPrefix(), clientv3.WithCountOnly())
	r.must(err)
	return resp.Count
}

// router is a table that remembers its changes.
type router struct {
	*client.Table
	mu      sync.Mutex
	changes []engine.Summary
}

func (r *rig) router(c *client.Client) *router {
	r.t.Helper()
	w := &router{}
	w.Table = c.NewTable(client.TableOptions{OnChange: func(s engine.Summary) {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.changes = append(w.changes, s)
	}})
	r.t.Cleanup(w.Close)
	r.must(w.Wait(r.ctx))
	return w
}

// states returns the states in which the router has seen an engine, in order.
func (w *router) states(name string) (states []engine.State) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.changes {
		if s.Name == name {
			states = append(states, s.State)
		}
	}
	return states
}

// agrees reports whether the table is settled, and has the engine as given.
func (w *router) agrees(want engine.Summary) bool {
	got, _ := w.Get(want.Name)
	return w.Status().Settled && got.BootID == want.BootID && got.Version == want.Version && got.State == want.State
}
