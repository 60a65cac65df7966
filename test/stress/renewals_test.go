//go:build stress

package stress

import (
	"context"
	"fmt"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

// liveFleet is engines that each have a Go client of their own, and the default TTL.
type liveFleet struct {
	t             *testing.T
	url           string
	registrations []*client.Registration
}

func startLiveFleet(t *testing.T, url string, size int) *liveFleet {
	f := &liveFleet{t: t, url: url, registrations: make([]*client.Registration, size)}
	var starting errgroup.Group
	starting.SetLimit(16)
	for i := range size {
		c := enginetest.Connect(t, client.Options{Servers: []string{url}})
		starting.Go(func() (err error) {
			spec := engine.Spec{Role: engine.Both, Model: engine.Model{Name: "m"}, Workerless: true}
			f.registrations[i], err = c.Register(t.Context(), fmt.Sprint("e", i), engine.Registration{Spec: spec})
			if err == nil {
				t.Cleanup(f.registrations[i].Abandon)
			}
			return err
		})
	}
	testkit.Check(t, starting.Wait())
	return f
}

// unconfirmed counts the engines whose last renewal has failed.
func (f *liveFleet) unconfirmed() (n int) {
	for _, r := range f.registrations {
		if !r.Status().Held {
			n++
		}
	}
	return n
}

// expectNoLapse goes by the events, as a boot that has lapsed either stays down or has one for its return.
func (f *liveFleet) expectNoLapse() {
	f.t.Helper()
	testkit.Eventually(f.t, "every lease is confirmed", func() bool { return f.unconfirmed() == 0 })
	c := enginetest.Connect(f.t, client.Options{Servers: []string{f.url}})
	events, _, err := c.FleetEvents(f.t.Context(), client.FleetEventQuery{Kinds: []engine.FleetEventKind{engine.KindReturned}, Limit: 1000})
	testkit.Check(f.t, err)
	ready, _, err := c.List(f.t.Context(), client.ListQuery{State: engine.Ready})
	testkit.Check(f.t, err)
	if len(events.Events) > 0 || len(ready.Engines) < len(f.registrations) {
		f.t.Errorf("%d leases have lapsed and returned, and %d of %d are there", len(events.Events), len(ready.Engines), len(f.registrations))
	}
}

func cpuTime(t *testing.T, pid int) time.Duration {
	const scheduled = 2 // The kind of a process's CPU clock, in the low bits of its id.
	var used unix.Timespec
	testkit.Check(t, unix.ClockGettime(int32(^pid<<3|scheduled), &used))
	return time.Duration(used.Nano())
}

// squeeze stands in for a cgroup's quota, which needs root: it stops the process whenever it is over its share of a core.
func squeeze(t *testing.T, pid int, share float64, lasting time.Duration) {
	defer func() { _ = syscall.Kill(pid, syscall.SIGCONT) }()
	for began, before := time.Now(), cpuTime(t, pid); time.Since(began) < lasting; time.Sleep(time.Millisecond) {
		signal := syscall.SIGCONT
		if float64(cpuTime(t, pid)-before) > share*float64(time.Since(began).Truncate(100*time.Millisecond)) {
			signal = syscall.SIGSTOP
		}
		testkit.Check(t, syscall.Kill(pid, signal))
	}
}

func TestAReplicaWithAThirdOfItsCPULosesNoLease(t *testing.T) {
	s := serve(t)
	fleet := startLiveFleet(t, s.url, 700)
	const sample = 6 * time.Second
	time.Sleep(sample) // The registrations' garbage is collected meanwhile.
	before := cpuTime(t, s.PID())
	time.Sleep(sample)
	need := float64(cpuTime(t, s.PID())-before) / float64(sample)
	t.Logf("the replica needs %.3f of a core", need)
	squeeze(t, s.PID(), need/3, 24*time.Second)
	fleet.expectNoLapse()
}

func TestASlowEtcdFailsNoRenewal(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), timeCap)
	defer cancel()
	cluster, err := testcluster.Start(ctx, testcluster.Options{Members: 1})
	testkit.Check(t, err)
	defer cluster.Close()
	replica, err := cluster.StartReplica(ctx, registrytest.Binary(t))
	testkit.Check(t, err)
	fleet := startLiveFleet(t, replica.URL, 1700)
	replica.Links[0].Slow(550 * time.Millisecond)
	for range 20 {
		time.Sleep(time.Second)
		if n := fleet.unconfirmed(); n > 0 {
			t.Fatalf("the last renewal of %d engines has failed", n)
		}
	}
	replica.Links[0].Heal()
	fleet.expectNoLapse()
}
