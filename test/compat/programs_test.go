//go:build compat

package compat

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// startToday starts today's server, and returns the environment that points a client at it.
func startToday(t *testing.T) (*registrytest.Server, []string) {
	registry := registrytest.Start(t, registrytest.Options{})
	return registry, []string{"KVREGISTRY_SERVER=" + registry.URL}
}

func awaitRenewal(t *testing.T, registry *registrytest.Server) {
	renewed := regexp.MustCompile(`kvregistry_requests_total\{code="ok",operation="renew"\} [1-9]`)
	testkit.Eventually(t, "a lease is renewed", func() bool {
		return renewed.Match(server{t: t, url: registry.URL}.call(http.StatusOK, http.MethodGet, "/metrics", nil))
	})
}

func TestTheReleasesAgentAndFeed(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		registry, env := startToday(t)
		fleet, file := enginetest.NewFleet(t, registry.URL), filepath.Join(t.TempDir(), "endpoints.yaml")
		awaitRouted := func(bootID string, want bool) {
			t.Helper()
			testkit.Eventually(t, "the feed's file follows boot "+bootID, func() bool {
				text, err := os.ReadFile(file)
				return err == nil && strings.Contains(string(text), bootID) == want
			})
		}
		standIn := enginetest.NewOptions(t, engine.Prefill, engine.SGLang)
		startAgent := func() *enginetest.Process {
			agent := []string{r.binary, "agent", "--name", "p", "--ttl", "5s", "--health-interval", "100ms", "--drain-delay", "1h"}
			return enginetest.Run(t, env, slices.Concat(agent, standIn.Flags(), []string{"--"}, enginetest.Command(standIn))...)
		}
		feed, agent := testkit.Run(t, env, r.binary, "feed", "llm-d", file), startAgent()
		first := fleet.Await("p", engine.Ready)
		awaitRouted(first.BootID, true)
		if got, _, err := fleet.Lookup(t.Context(), client.LookupQuery{Name: "p"}); err != nil || got.Workers[0].Ports["zmq"] == 0 {
			t.Errorf("the mirrored ranks are %+v, %v", got, err)
		}
		awaitRenewal(t, registry)

		registry.Restart()
		feed.Await("(?s)the watch is broken.*the watch is connected")
		awaitRenewal(t, registry)
		agent.KillEngine()
		fleet.Await("p", engine.Down, func(s *engine.Summary) bool { return s.Reason == engine.ReasonCrashed })
		awaitRouted(first.BootID, false)

		agent = startAgent()
		second := fleet.Await("p", engine.Ready, enginetest.After(first))
		awaitRouted(second.BootID, true)
		agent.Signal(syscall.SIGTERM)
		fleet.Await("p", engine.Draining)
		awaitRouted(second.BootID, false)
		agent.Terminate()
		fleet.Await("p", engine.Down, func(s *engine.Summary) bool { return s.Reason == engine.ReasonStopped })
	})
}

func TestTheReleasesCommandLine(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		registry, env := startToday(t)
		server{t: t, url: registry.URL}.register(newBoot("default", "d", "decode"))
		watch := testkit.Run(t, env, r.binary, "watch")
		spec := testkit.WriteFile(t, t.TempDir(), "p.yaml", `{role: prefill, connector: nixl, model: {name: org/model},
  workers: [{host: 192.0.2.11, ports: {side_channel: 5600}, kv_base_addrs: [0x7f5b00000000]}]}`)
		register := testkit.Run(t, env, r.binary, "register", "p", "-f", spec)
		watch.Await("p  ready")
		for _, step := range [][2]string{
			{"ls", `d +decode +ready.*\np +prefill +ready`},
			{"get p --workers", "0x7f5b00000000"},
			{"describe p", `Pairs with: +d\n`},
			{"explain 192.0.2.11:5600 d", "p -> d: can pair"},
			{"status", "2 ready"},
			{"drain --host 192.0.2.11 --yes", "p is draining"},
			{"undrain p", "p is ready"},
			{"evict p", `p is down \(evicted\)`},
		} {
			got := output(t, env, append([]string{r.binary}, strings.Fields(step[0])...)...)
			if !regexp.MustCompile(step[1]).MatchString(got) {
				t.Errorf("kvregistry %s printed %q, want %q", step[0], got, step[1])
			}
		}
		watch.Await(`p  down \(evicted\)`)
		if code := register.Wait(); code != 1 {
			t.Errorf("register exited with %d after the eviction, want 1", code)
		}
	})
}

func TestTheReleasesGoClient(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		program := testkit.WriteFile(t, r.source, "compat_client.go", testkit.ReadFile(t, "testdata/client.go"))
		runClient(t, nil, r.build(t, "client", program))
	})
}

func TestTheReleasesPythonClient(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		runClient(t, []string{"PYTHONPATH=" + filepath.Join(r.source, "python", "src")}, "python3", "-B", "-u", "testdata/client.py")
	})
}

// runClient restarts today's server under one of the client programs in testdata, which make their own checks.
func runClient(t *testing.T, env []string, command ...string) {
	registry, server := startToday(t)
	program := testkit.Run(t, append(env, server...), command...)
	program.Await("waiting for the server to stop")
	awaitRenewal(t, registry)
	registry.Stop()
	program.Await("waiting for the server to return")
	registry.Restart()
	if code := program.Wait(); code != 0 {
		t.Errorf("the client exited with %d", code)
	}
}
