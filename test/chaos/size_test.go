package chaos

import (
	"bufio"
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
	"github.com/kvregistry/kvregistry/lease"
)

// withPayloads gives each worker bytes that do not compress.
func withPayloads(boot *engine.Registration, size int) *engine.Registration {
	for i := range boot.Workers {
		boot.Workers[i].Payload = make([]byte, size)
		_, _ = rand.Read(boot.Workers[i].Payload) // It never fails.
	}
	return boot
}

func TestLargestRegistrationsAreReadBackWholeOnADefaultEtcd(t *testing.T) {
	r := newSerialRig(t, testcluster.Options{Direct: true})
	_, writer := r.replica()
	replica, reader := r.replica()
	resp, err := (&http.Client{Timeout: rigTime}).Get(replica.URL + "/v1/namespaces/default/watch")
	r.must(err)
	defer resp.Body.Close()
	watch := bufio.NewScanner(resp.Body)
	watch.Buffer(nil, 64<<20)
	for name, boot := range map[string]*engine.Registration{
		"descriptor-of-5-mb": withPayloads(newBoot(1, longTTL), 5_000_000),
		"payload-of-8-mib":   withPayloads(newBoot(1, longTTL), 8<<20),
		"ranks-256":          withPayloads(newBoot(256, longTTL), 8<<10),
		"ranks-4096":         withPayloads(newBoot(4096, longTTL), 256),
	} {
		r.publish(writer, name, boot)
		r.expect(reader, name, boot)
		for line := ""; !strings.Contains(line, boot.BootID); {
			if !watch.Scan() {
				t.Fatalf("the watch ended: %v", watch.Err())
			}
			line = watch.Text()
			if len(line) > 64<<10 || strings.Contains(line, `"payload"`) || strings.Contains(line, "kv_base_addrs") {
				t.Fatalf("the watch carried workers' data, in %d bytes: %.200s", len(line), line)
			}
		}
	}
}

func TestReplicaKilledMidwayLeavesTheOldDataOrTheNew(t *testing.T) {
	r := newRig(t, testcluster.Options{Members: 1})
	doomed, writer := r.replica()
	_, c := r.replica()
	// interrupt kills the replica once a part of the data is in etcd.
	interrupt := func(name string, boot *engine.Registration) {
		t.Helper()
		r.must(doomed.Resume(r.ctx))
		doomed.Links[0].BlackHoleAfter(4_500_000) // In base64, the whole is 6.7 MB.
		before, failed := r.keys("bulk/"), make(chan error, 1)
		go func() {
			for {
				if _, err := writer.Publish(r.ctx, name, boot); err == nil || !doomed.Running() {
					failed <- err
					return
				}
			}
		}()
		eventually(t, "the data starts to arrive", func() bool { return r.keys("bulk/") > before })
		doomed.Kill()
		doomed.Cut()
		r.Heal()
		r.expectCode(<-failed, engine.CodeUnavailable)
	}

	old := withPayloads(newBoot(1, longTTL), 5_000_000)
	interrupt("p", old)
	_, err := r.lookup(c, "p")
	r.expectCode(err, engine.CodeNotFound)
	r.publish(c, "p", old)
	whole := r.keys("bulk/")

	update := *old
	update.Seq, update.Workers = 2, withPayloads(newBoot(1, longTTL), 5_000_000).Workers
	interrupt("p", &update)
	r.expect(c, "p", old)
	r.publish(c, "p", &update)
	r.expect(c, "p", &update)
	if left := r.keys("bulk/"); left != whole {
		t.Errorf("etcd has %d chunks after the retry, and had %d for the same size", left, whole)
	}

	interrupt("p", withPayloads(newBoot(1, 5), 5_000_000))
	eventually(t, "the pieces that nobody came back for lapse", func() bool { return r.keys("bulk/") == whole })
	r.expect(c, "p", &update)
}

// keepAlive renews leases straight in etcd, in bursts, so that they all fall due together after stop.
func (r *rig) keepAlive(ids []lease.ID, every time.Duration) (stop func()) {
	ctx, cancel := context.WithCancel(r.ctx)
	stream, err := pb.NewLeaseClient(r.etcd().ActiveConnection()).LeaseKeepAlive(ctx)
	r.must(err)
	var running sync.WaitGroup
	running.Go(func() {
		for _, err := stream.Recv(); err == nil; {
			_, err = stream.Recv()
		}
	})
	last := make(chan struct{})
	running.Go(func() {
		for done := false; !done; {
			select {
			case <-last:
				done = true
			case <-time.After(every):
			}
			for _, id := range ids {
				_ = stream.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)}) // The test counts the leases that lived.
			}
		}
		_ = stream.CloseSend()
	})
	return sync.OnceFunc(func() {
		close(last)
		running.Wait()
		cancel()
	})
}

func TestSurvivorsAreUnharmedWhenFiveThousandLeasesExpireTogether(t *testing.T) {
	const doomed, ttl = 5000, 10
	r := newSerialRig(t, testcluster.Options{Members: 1, Direct: true})
	replica, c := r.replica()
	boots, ids := make([]*engine.Registration, doomed), make([]lease.ID, doomed)
	for i := range boots {
		boots[i] = newBoot(1, ttl)
		ids[i] = lease.Derive("default", boots[i].Lease)
	}
	stop := r.keepAlive(ids, 3*time.Second)
	defer stop()
	var starting errgroup.Group
	starting.SetLimit(32)
	for i, boot := range boots {
		starting.Go(func() error {
			for {
				_, err := c.Publish(r.ctx, fmt.Sprint("doomed-", i), boot)
				if code := engine.CodeOf(err); code != engine.CodeUnavailable && code != engine.CodeRateLimited {
					return err
				}
			}
		})
	}
	r.must(starting.Wait())
	survivors := map[string]*client.Registration{}
	for i := range 8 {
		name := fmt.Sprint("survivor-", i)
		survivors[name] = r.register(c, name, newBoot(1, 5))
	}
	table := r.router(c)
	if engines, _ := table.Engines(); len(engines) != doomed+len(survivors) {
		t.Fatalf("%d engines are live before the expiries", len(engines))
	}

	stop()
	t.Parallel()
	// etcd revokes at most 1,000 leases a second, and far fewer on a loaded machine.
	r.must(replica.Until(r.ctx, func(context.Context) error {
		time.Sleep(200 * time.Millisecond)
		if engines, status := table.Engines(); !status.Settled || len(engines) > len(survivors) {
			return fmt.Errorf("the router has %d engines, with %+v", len(engines), status)
		}
		return nil
	}))
	for name, survivor := range survivors {
		if states := table.states(name); len(states) != 1 || survivor.Err() != nil {
			t.Errorf("%s was seen as %v, and ended with %v", name, states, survivor.Err())
		}
	}
	if leases, chunks := r.status(c).Leases, r.keys("bulk/"); leases != len(survivors) || chunks != int64(leases) {
		t.Errorf("%d leases and %d chunks are left", leases, chunks)
	}
	metrics, err := testkit.Get(r.ctx, replica.URL+"/metrics")
	r.must(err)
	for name, most := range map[string]float64{"go_memstats_sys_bytes": 256 << 20, "go_goroutines": 1000} {
		match := regexp.MustCompile(`(?m)^` + name + ` (\S+)$`).FindStringSubmatch(metrics)
		if match == nil {
			t.Fatalf("there is no metric %s", name)
		}
		value, err := strconv.ParseFloat(match[1], 64)
		r.must(err)
		t.Logf("%s is %.0f", name, value)
		if value > most {
			t.Errorf("%s is over %.0f", name, most)
		}
	}
}
