//go:build stress

package stress

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/noise"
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

func (f *liveFleet) expectNoLapse() {
	f.t.Helper()
	testkit.Eventually(f.t, "every lease is confirmed", func() bool { return f.unconfirmed() == 0 })
	c := enginetest.Connect(f.t, client.Options{Servers: []string{f.url}})
	ready, _, err := c.List(f.t.Context(), client.ListQuery{State: engine.Ready})
	testkit.Check(f.t, err)
	metrics, err := testkit.Get(f.t.Context(), f.url+"/metrics")
	testkit.Check(f.t, err)
	lapsed := regexp.MustCompile(`(?m)^kvregistry_lease_expiries_total .*`).FindString(metrics)
	if lapsed != "kvregistry_lease_expiries_total 0" || len(ready.Engines) < len(f.registrations) {
		f.t.Errorf("%q, and %d of %d engines are there", lapsed, len(ready.Engines), len(f.registrations))
	}
}

func TestAReplicaWithAThirdOfItsCPULosesNoLease(t *testing.T) {
	s := serve(t)
	fleet := startLiveFleet(t, s.url, 700)
	time.Sleep(6 * time.Second) // The registrations' garbage is collected meanwhile.
	// One renewal in each TTL takes 27% of the need, so the sample must not be much too low. It spans several of
	// the fleet's waves of renewals, and a garbage collection.
	const sample = 18 * time.Second
	before := s.CPUTime()
	time.Sleep(sample)
	need := float64(s.CPUTime()-before) / float64(sample)
	t.Logf("the replica needs %.3f of a core", need)
	release := s.Squeeze(need / 3)
	time.Sleep(24 * time.Second)
	release()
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

func TestAStarvedReplicaShedsLookupsKeepsItsLeasesAndSaysSo(t *testing.T) {
	s := serve(t)
	fleet := startLiveFleet(t, s.url, 50)
	s.put(noisy+"/engines/p", noise.Boot{Payload: payload(4 << 10)})
	flooding, stop := context.WithCancel(s.ctx)
	var flood sync.WaitGroup
	for range 300 {
		own := *s
		own.http = &http.Client{Transport: new(http.Transport)}
		flood.Go(func() {
			defer own.http.CloseIdleConnections()
			for flooding.Err() == nil {
				if own.send(flooding, http.MethodGet, noisy+"/engines/p/workers", nil).status == http.StatusTooManyRequests {
					retry.Sleep(flooding, time.Second)
				}
			}
		})
	}
	release := s.Squeeze(0.03)
	testkit.Eventually(t, "lookups are shed", func() bool { return s.metric(`requests_shed_total{class="lookup"}`) > 0 })
	s.put(quiet+"/engines/p", noise.Boot{})
	s.succeed(http.MethodGet, quiet+"/engines/p/workers", nil)
	s.succeed(http.MethodPut, noisy+"/engines/p/drain", nil)
	if found := s.succeed(http.MethodGet, noisy+"/findings", nil); !strings.Contains(found, `"code":"overloaded"`) {
		t.Errorf("the findings are %.500s", found)
	}
	time.Sleep(2 * engine.DefaultTTL * time.Second)
	release()
	stop()
	flood.Wait()
	fleet.expectNoLapse()
}
