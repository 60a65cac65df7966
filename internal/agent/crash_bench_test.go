package agent_test

import (
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// BenchmarkCrashToWatcher measures from kill -9 of an engine to a watcher's
// callback. For comparison it kills the agent too, once, which leaves it to the TTL.
func BenchmarkCrashToWatcher(b *testing.B) {
	fleet := enginetest.NewFleet(b, registrytest.Serve(b).URL)
	heard := make(chan time.Time, 1)
	table := fleet.NewTable(client.TableOptions{OnChange: func(s engine.Summary) {
		if s.State == engine.Down {
			heard <- time.Now()
		}
	}})
	defer table.Close()
	o := enginetest.NewOptions(b, engine.Prefill, engine.SGLang)
	measure := func(kill func(*enginetest.Process)) time.Duration {
		agent := fleet.Agent("p0", o.Flags(), enginetest.Command(o))
		testkit.Eventually(b, "the watcher has the engine", func() bool {
			s, _ := table.Get("p0")
			return s.State == engine.Ready
		})
		start := time.Now()
		kill(agent)
		took := (<-heard).Sub(start)
		agent.Wait()
		return took
	}
	var times []time.Duration
	for b.Loop() {
		times = append(times, measure((*enginetest.Process).KillEngine))
	}
	byTTL := measure(func(agent *enginetest.Process) { agent.Signal(syscall.SIGKILL) })
	slices.Sort(times)
	median := times[len(times)/2]
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median.Seconds()*1000, "median-ms")
	b.ReportMetric(times[len(times)-1].Seconds()*1000, "max-ms")
	b.ReportMetric(byTTL.Seconds()*1000, "ttl-ms")
	b.ReportMetric(float64(byTTL)/float64(median), "ttl/median")
}
