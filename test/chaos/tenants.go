package chaos

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/noise"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
	"github.com/kvregistry/kvregistry/test/chaos/validate"
)

// TenantReport is the outcome of one scene in which a quiet namespace works beside a noisy one.
type TenantReport struct {
	Scene string
	// Quiet counts the quiet namespace's requests, and Noisy the other's writes by status.
	Quiet      int
	Noisy      map[int]int
	Violations []validate.Violation
}

func (r TenantReport) String() string {
	var out strings.Builder
	fmt.Fprintf(&out, "%s\n%8d  requests of the quiet namespace\n%8d  writes of the noisy one taken, %d refused with 429, %d with 507, and %d unavailable\n%8d  violations\n",
		r.Scene, r.Quiet, r.Noisy[200]+r.Noisy[204], r.Noisy[429], r.Noisy[507], r.Noisy[503]+r.Noisy[0], len(r.Violations))
	for _, v := range r.Violations[:min(len(r.Violations), 5)] {
		fmt.Fprintf(&out, "  %v\n", v)
	}
	return out.String()
}

// TenantScene makes noise for the given time, and returns an error if the harness fails.
type TenantScene func(ctx context.Context, binary string, length time.Duration) (TenantReport, error)

var allNoise = noise.Load{Flood: 128, Crashing: 2, Hoarded: 200, SlowReaders: 64, Wide: 512}

// TenantScenes returns the scenes.
func TenantScenes() []TenantScene {
	return []TenantScene{
		onCluster("all kinds of noise", allNoise),
		// Alone, each of these gets much further than it does beside the others.
		onCluster("a hoard", noise.Load{Hoarded: 200}),
		onCluster("a flood of restarts", noise.Load{Flood: 128, Crashing: 2}),
		onSmallDisk,
	}
}

// fastClock is the server with a clock that is two hours ahead.
var fastClock = Mutant{Name: "fast-clock", file: "registry/internal/store/clock.go", from: "time.Now()", to: "time.Now().Add(2 * time.Hour)"}

func onCluster(name string, load noise.Load) TenantScene {
	return func(ctx context.Context, binary string, length time.Duration) (report TenantReport, err error) {
		report.Scene = name + " on three replicas, one with a clock two hours fast"
		fast, err := fastClock.Build()
		if _, unbuilt := testkit.EtcdBinary(); errors.Join(err, unbuilt) != nil {
			return report, errors.Join(err, unbuilt)
		}
		ctx, cancel := context.WithTimeout(ctx, stepTime+length)
		defer cancel()
		quota := fmt.Sprint(256 << 20)
		cluster, err := testcluster.Start(ctx, testcluster.Options{Direct: true, Flags: []string{"--quota-backend-bytes", quota, "--auto-compaction-retention", "5s"}})
		if err != nil {
			return report, err
		}
		defer cluster.Close()
		for _, binary := range []string{fast, binary, binary} {
			if _, err := cluster.StartReplica(ctx, binary, "--settle", "0s", "--max-in-flight-bytes", "256MiB", "--etcd-quota-bytes", quota); err != nil {
				return report, err
			}
		}
		err = report.play(ctx, binary, cluster.URLs(), load, length, func(*quietTenant) error { return nil })
		return report, errors.Join(err, cluster.Crashed())
	}
}

// play lets the quiet tenant work during the noise, and then calls after, with the fed fleet still watched.
func (r *TenantReport) play(ctx context.Context, binary string, urls []string, load noise.Load, length time.Duration, after func(*quietTenant) error) (err error) {
	dir, err := os.MkdirTemp("", "tenants-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	quiet, err := newQuietTenant(urls)
	if err != nil {
		return err
	}
	defer quiet.close()
	fed, err := startFedFleet(ctx, binary, dir, urls, engine.DefaultTTL*time.Second)
	defer func() {
		dropped, crashed := fed.close()
		r.Quiet, r.Violations, err = quiet.requests, append(quiet.violations, dropped...), errors.Join(err, crashed)
	}()
	if err != nil {
		return err
	}
	stopWatching, err := quiet.watch(ctx)
	defer stopWatching()
	if err != nil {
		return err
	}

	tenant := &noise.Tenant{URLs: urls}
	noisy, stop := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() { tenant.Run(noisy, load) })
	quiet.work(ctx, length)
	stop()
	running.Wait()
	r.Noisy = tenant.Replies()
	return after(quiet)
}
