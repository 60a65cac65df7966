//go:build stress

package stress

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/noise"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/test/chaos"
)

func TestAWideEngineStartsInLinearBytesAndIsReplaced(t *testing.T) {
	s := serve(t)
	defer s.neighbour()()
	start := func(processes int) (replyBytes int) {
		var total atomic.Int64
		id := uuid.NewString()
		each(processes, processes, func(rank int) {
			total.Add(int64(len(s.putWithRetries(noisy+"/engines/wide", noise.Process(id, processes, rank)).body)))
		})
		if summary := s.succeed(http.MethodGet, noisy+"/engines/wide", nil); !strings.Contains(summary, `"state":"ready"`) || !strings.Contains(summary, id) {
			t.Fatalf("the engine is %.300s", summary)
		}
		return int(total.Load())
	}
	quarter := start(1024)
	atMost(t, "the replies to 4,096 processes", start(4096), 5*quarter)
	s.put(noisy+"/engines/wide", noise.Boot{})
	if leases := s.metric("leases"); leases > 2 {
		t.Errorf("%d leases are left", leases)
	}
}

func TestALargeEngineThatRestartsFillsTheStoreForNobody(t *testing.T) {
	s := serve(t, "--quota-bytes", "410MiB", "--max-bytes", "154MiB", "--max-payload-bytes", "20MiB")
	defer s.neighbour()()
	data := payload(20_000_000)
	for range 32 {
		s.putWithRetries(noisy+"/engines/large", noise.Boot{Payload: data})
	}
	if status := s.succeed(http.MethodGet, "/v1/status", nil); strings.Contains(status, "NOSPACE") {
		t.Errorf("etcd raised its alarm: %s", status)
	}
}

func TestACrashLoopKeepsTheDataDirectoryBounded(t *testing.T) {
	const quota = 256 * mib
	s := serve(t, "--quota-bytes", fmt.Sprint(quota))
	ctx, stop := context.WithCancel(s.ctx)
	var (
		largest   int
		measuring sync.WaitGroup
	)
	measuring.Go(func() {
		for retry.Sleep(ctx, 20*time.Millisecond) {
			largest = max(largest, s.onDisk())
		}
	})
	data := payload(5 * mib)
	for range 250 {
		s.putWithRetries(noisy+"/engines/large", noise.Boot{Payload: data})
	}
	stop()
	measuring.Wait()
	atMost(t, "the data directory, during 1.6 GiB of writes", largest, quota+512*mib)
	s.Kill()
	testkit.Check(t, s.Start())
	testkit.Eventually(t, "what is left of the log opens", func() bool {
		return len(s.send(s.ctx, http.MethodGet, noisy+"/engines/large/workers", nil).body) > len(data)
	})
}

func TestAQuietNamespaceNoticesNothingOfANoisyOne(t *testing.T) {
	for _, scene := range chaos.TenantScenes() {
		report, err := scene(t.Context(), registrytest.Binary(t), 12*time.Second)
		t.Log(report)
		testkit.Check(t, err)
		if len(report.Violations) > 0 || report.Noisy[http.StatusOK] == 0 {
			t.Error("the quiet namespace was hurt, or there was no noise")
		}
	}
}
