package feed_test

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/feed/gateway"
	"github.com/kvregistry/kvregistry/internal/feed/workerapi"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

// startReporting runs a feed with a short lease, of the registry and the router at these URLs.
func (r *rig) startReporting(registry, routerURL string) (stop func()) {
	options := feed.Options{
		Config: feed.Config{Owner: feed.Owner{Name: "us"}}, Interval: 10 * time.Millisecond, Metrics: feed.NewMetrics(),
		Probe: feed.ProbeOptions{Interval: time.Second}, Log: slog.New(slog.NewTextHandler(r.logFile, nil)),
		Report: feed.ReportOptions{Kind: "smg", Router: routerURL, TTLSeconds: 3},
	}
	router, err := gateway.New(workerapi.Options{URL: routerURL, Owner: options.Owner, OnFailedCall: options.Metrics.CountFailedCall})
	testkit.Check(r.t, err)
	c := enginetest.Connect(r.t, client.Options{Servers: []string{registry}})
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		if err := feed.Run(ctx, c, router, options); err != nil {
			r.t.Error(err)
		}
	})
	stop = func() {
		cancel()
		running.Wait()
	}
	r.t.Cleanup(stop)
	return stop
}

func (r *rig) publishPair() {
	decoder := boot("md")
	decoder.Role, decoder.Bootstrap = engine.Decode, nil
	r.publish("md", decoder)
	r.publish("mp", boot("mp"))
}

// awaitReport waits for the feeds' states and engines, and the codes of their findings.
func (r *rig) awaitReport(want string) {
	r.t.Helper()
	var got []string
	defer func() {
		if r.t.Failed() {
			r.t.Logf("the registry last said %q", got)
		}
	}()
	testkit.Eventually(r.t, "the registry says "+want, func() bool {
		feeds, _, err := r.fleet.Feeds(r.t.Context())
		found, _, findingsErr := r.fleet.Findings(r.t.Context())
		if err != nil || findingsErr != nil {
			return false
		}
		got = nil
		for _, f := range feeds.Feeds {
			got = append(got, string(f.State))
			for _, m := range f.Report.Models {
				got = append(got, m.Engines...)
			}
		}
		for _, f := range found.Findings {
			if f.Router != "" {
				got = append(got, f.Code)
			}
		}
		return strings.Join(got, " ") == want
	})
}

// intercept serves what a URL does, but for the requests that handle takes.
func intercept(t *testing.T, target string, handle func(http.ResponseWriter, *http.Request) (taken bool)) string {
	u, err := url.Parse(target)
	testkit.Check(t, err)
	proxy := httputil.NewSingleHostReverseProxy(u)
	proxy.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if !handle(w, req) {
			proxy.ServeHTTP(w, req)
		}
	}))
	t.Cleanup(server.Close)
	return server.URL
}

func TestTheRegistryHearsWhatTheRouterHasAndLacks(t *testing.T) {
	r := newRig(t)
	r.publishPair()
	var down atomic.Bool
	stop := r.startReporting(r.registry.URL, intercept(t, r.router.URL, func(w http.ResponseWriter, _ *http.Request) bool {
		taken := down.Load()
		if taken {
			w.WriteHeader(http.StatusBadGateway)
		}
		return taken
	}))
	r.awaitReport("live md mp")
	down.Store(true)
	r.awaitReport("live md mp router_unreachable")

	// The registry has both sides as ready all along.
	r.router.locked(func() { r.router.refuse = "http://mp" })
	r.router.restart()
	down.Store(false)
	r.awaitReport("live md router_problem")
	time.Sleep(feed.StuckAfter / 2)
	r.awaitReport("live md router_cannot_serve router_stuck")
	r.router.locked(func() { r.router.refuse = "" })
	r.awaitReport("live md mp")
	stop()
	r.awaitReport("")
}

func TestAFeedThatReportsButCannotWatchIsAFinding(t *testing.T) {
	r := newRig(t)
	var mended atomic.Bool
	r.startReporting(intercept(t, r.registry.URL, func(w http.ResponseWriter, req *http.Request) bool {
		taken := strings.HasSuffix(req.URL.Path, "/watch") && !mended.Load()
		if taken {
			w.WriteHeader(http.StatusTooManyRequests)
		}
		return taken
	}), r.router.URL)
	r.awaitReport("live")
	time.Sleep(5 * time.Second) // Of the three TTLs that it takes.
	r.awaitReport("live feed_without_watch")
	mended.Store(true)
	r.awaitReport("live")
}

func TestAFeedThatCannotReportFeedsAsBefore(t *testing.T) {
	for name, answer := range map[string]func(http.ResponseWriter, *http.Request){
		"an older registry": http.NotFound,
		"a refusal":         func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusForbidden) },
		"no answer": func(_ http.ResponseWriter, req *http.Request) {
			_, _ = io.Copy(io.Discard, req.Body)
			<-req.Context().Done()
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			var reports atomic.Int64
			stop := r.startReporting(intercept(t, r.registry.URL, func(w http.ResponseWriter, req *http.Request) bool {
				taken := strings.Contains(req.URL.Path, "/feed-leases/")
				if taken {
					reports.Add(1)
					answer(w, req)
				}
				return taken
			}), r.router.URL)
			testkit.Eventually(t, "the feed tries to report", func() bool { return reports.Load() > 0 })
			r.publishPair()
			r.expect("md mp")
			testkit.Check(t, r.fleet.Evict(t.Context(), "mp", ""))
			r.expect("md")
			testkit.Eventually(t, "it has tried twice more", func() bool { return reports.Load() > 2 })
			stop()
			if log := testkit.ReadFile(t, r.logFile.Name()); strings.Count(log, "cannot report") != 1 {
				t.Errorf("want one line on it in the log:\n%s", log)
			}
		})
	}
}

func TestNoOutageOfTheRegistryMakesALiveFeedLookDead(t *testing.T) {
	r := newRig(t)
	cluster, err := testcluster.Start(t.Context(), testcluster.Options{Members: 1, Direct: true})
	testkit.Check(t, err)
	t.Cleanup(cluster.Close)
	r.registry.Stop()
	options := registrytest.Options{Listen: hostOf(r.registry.URL), EtcdEndpoints: []string{cluster.Members[0].Addr}}
	options.Registry.Settle = 2 * time.Second
	r.registry = registrytest.Start(t, options)
	r.startReporting(r.registry.URL, r.router.URL)
	r.awaitReport("live")
	r.publishPair()
	r.awaitReport("live md mp")

	r.registry.Stop()
	time.Sleep(5 * time.Second) // etcd runs on, and ends the lease.
	r.registry.Restart()
	testkit.Eventually(t, "the registry settles", func() bool {
		_, freshness, _ := r.fleet.Feeds(t.Context())
		return freshness.Settled
	})
	r.awaitReport("live md mp")
	lost, _, err := r.fleet.FleetEvents(t.Context(), client.FleetEventQuery{Kinds: []engine.FleetEventKind{engine.KindFeedLost}})
	if err != nil || len(lost.Events) > 0 {
		t.Error(lost, err)
	}

	r.registry.Stop()
	r.registry = registrytest.Start(t, registrytest.Options{Listen: options.Listen})
	r.publishPair()
	r.awaitReport("live md mp")
}
