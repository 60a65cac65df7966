package agent_test

import (
	"os"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

// eachKind runs a test for both mirrors, and for an engine without one.
func eachKind(t *testing.T, test func(*testing.T, *enginetest.Fleet, string, enginetest.Options)) {
	_, registry := newFleet(t)
	for _, connector := range []engine.Connector{engine.SGLang, engine.Mooncake, engine.NIXL} {
		t.Run(string(connector), func(t *testing.T) {
			t.Parallel()
			test(t, enginetest.NewFleet(t, registry.URL), string(connector), enginetest.NewOptions(t, engine.Prefill, connector))
		})
	}
}

func TestARestartedSidecarKeepsTheBootAndWatchersSeeNothing(t *testing.T) {
	eachKind(t, func(t *testing.T, fleet *enginetest.Fleet, name string, o enginetest.Options) {
		e, flags := enginetest.Start(t, o), append(o.Flags(), "--ttl", "300s")
		sidecar := fleet.Agent(name, flags, nil)
		first := fleet.Await(name, engine.Ready)
		var (
			mu   sync.Mutex
			seen []engine.State
		)
		table := fleet.NewTable(client.TableOptions{OnChange: func(s engine.Summary) {
			mu.Lock()
			defer mu.Unlock()
			if s.Name == name {
				seen = append(seen, s.State)
			}
		}})
		defer table.Close()
		testkit.Check(t, table.Wait(t.Context()))
		for _, sig := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
			sidecar.Signal(sig)
			sidecar.Wait()
			sidecar = fleet.Agent(name, flags, nil)
			sidecar.Await(first.BootID + `.*"registered"`)
		}
		// This change shows that the last sidecar has the lease, and flushes the watch.
		e.Unhealthy.Store(true)
		testkit.Eventually(t, "the watcher hears", func() bool {
			mu.Lock()
			defer mu.Unlock()
			return len(seen) > 1
		})
		table.Close()
		if !slices.Equal(seen, []engine.State{engine.Ready, engine.Unready}) {
			t.Errorf("the watcher saw %v", seen)
		}
	})
}

func TestASidecarLetsItsLeaseLapseAndTheBootReturns(t *testing.T) {
	eachKind(t, func(t *testing.T, fleet *enginetest.Fleet, name string, o enginetest.Options) {
		enginetest.Start(t, o)
		sidecar := fleet.Agent(name, append(o.Flags(), "--ttl", "2s"), nil)
		first := fleet.Await(name, engine.Ready)
		if code := sidecar.Terminate(); code != 0 {
			t.Errorf("exit %d", code)
		}
		fleet.Await(name, engine.Down, because("expired"))
		fleet.Agent(name, o.Flags(), nil)
		if s := fleet.Await(name, engine.Ready); s.BootID != first.BootID || s.Generation != first.Generation {
			t.Errorf("the boot went from %+v to %+v", first, s)
		}
	})
}

func TestASidecarEndsTheBootWhenThePortCloses(t *testing.T) {
	eachKind(t, func(t *testing.T, fleet *enginetest.Fleet, name string, o enginetest.Options) {
		e := enginetest.Start(t, o)
		fleet.Agent(name, append(o.Flags(), "--ttl", "300s"), nil)
		first := fleet.Await(name, engine.Ready)
		e.Stop()
		fleet.Await(name, engine.Down, because("crashed"))
		e = enginetest.Start(t, o)
		fleet.Await(name, engine.Ready, enginetest.After(first))
		if _, err := fleet.Drain(t.Context(), name, engine.DrainRequest{}); err != nil {
			t.Fatal(err)
		}
		e.Stop()
		fleet.Await(name, engine.Down, because("stopped"))
	})
}

func TestASidecarTellsARestartThatItDidNotSee(t *testing.T) {
	eachKind(t, func(t *testing.T, fleet *enginetest.Fleet, name string, o enginetest.Options) {
		flags := append(o.Flags(), "--ttl", "300s")
		newID := func() {}
		if o.BootstrapPort == 0 { // Nothing else tells this engine's lives apart.
			file := testkit.WriteFile(t, t.TempDir(), "boot", "")
			flags = append(flags, "--boot-id-file", file)
			newID = func() { _ = os.WriteFile(file, []byte(uuid.NewString()+"\n"), 0o600) }
		}
		newID()
		e := enginetest.Start(t, o)
		sidecar := fleet.Agent(name, flags, nil)
		last := fleet.Await(name, engine.Ready)
		for _, absence := range []struct{ begin, end func() }{
			{func() { sidecar.Signal(syscall.SIGSTOP) }, func() { sidecar.Signal(syscall.SIGCONT) }},
			{func() { sidecar.Kill() }, func() { sidecar = fleet.Agent(name, flags, nil) }},
		} {
			absence.begin()
			e.Stop()
			newID()
			e = enginetest.Start(t, o)
			absence.end()
			last = fleet.Await(name, engine.Ready, enginetest.After(last))
			if o.BootstrapPort != 0 && last.Replicas[0].Ports["zmq"] != e.RankPort(0) {
				t.Errorf("the new boot has %+v, want port %d", last.Replicas, e.RankPort(0))
			}
		}
	})
}

func TestASidecarThatStartsBeforeItsEngineMakesANewBoot(t *testing.T) {
	fleet, _ := newFleet(t)
	o := enginetest.NewOptions(t, engine.Decode, engine.NIXL)
	e, flags := enginetest.Start(t, o), append(o.Flags(), "--ttl", "300s")
	sidecar := fleet.Agent("d0", flags, nil)
	first := fleet.Await("d0", engine.Ready)
	sidecar.Kill()
	e.Stop()
	fleet.Agent("d0", flags, nil).Await("the engine is not ready")
	enginetest.Start(t, o)
	fleet.Await("d0", engine.Ready, enginetest.After(first))
}

func TestASidecarStoppedAfterItsEngineReportsTheEnd(t *testing.T) {
	fleet, _ := newFleet(t)
	o := enginetest.NewOptions(t, engine.Decode, engine.NIXL)
	e := enginetest.Start(t, o)
	sidecar := fleet.Agent("d0", append(o.Flags(), "--ttl", "300s", "--health-interval", "1h"), nil)
	fleet.Await("d0", engine.Ready)
	e.Stop()
	sidecar.Terminate()
	fleet.Await("d0", engine.Down, because("crashed"))
}
