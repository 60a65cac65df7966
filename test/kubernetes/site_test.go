//go:build kubernetes

package kubernetes

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

const (
	routerAddress = "127.0.0.1:8080"
	// allEngines are the pods of the manual's stack, without its name.
	allEngines = "decode-0 decode-1 prefill-0 prefill-1"
)

// site is a cluster on which the manual's commands have installed the registry.
type site struct {
	*cluster
	// login is the manual's script for operators, and admin a client with its settings.
	login string
	admin *client.Client
	// enginePorts are where the stand-ins listen, by role.
	enginePorts map[string]int
}

func install(c *cluster, flags string) *site {
	c.t.Helper()
	// They stand in for kubectl port-forward, which needs a kubelet.
	c.network.forward("127.0.0.1:7600", "kvregistry", "kvregistry")
	c.network.forward(routerAddress, "llm", "qwen-router")
	c.sh(c.manual("helm install kvregistry") + " " + flags)
	s := &site{cluster: c, login: withoutPortForward(c.manual("create token"))}
	s.admin = s.clientWith(s.sh("{ " + s.login + "\n} > /dev/null 2>&1; echo $KVREGISTRY_TOKEN"))
	return s
}

func withoutPortForward(script string) string {
	_, rest, _ := strings.Cut(script, "&\n")
	return rest
}

func (s *site) clientWith(token string) *client.Client {
	c, err := client.New(client.Options{
		Servers: []string{"https://127.0.0.1:7600"}, Namespace: "llm", Token: token, CACert: filepath.Join(s.dir, "ca.crt"),
	})
	testkit.Check(s.t, err)
	s.t.Cleanup(c.Close)
	return c
}

// installStack runs the manual's command, for one of the examples.
func (s *site) installStack(example, flags string) {
	s.t.Helper()
	s.enginePorts = map[string]map[string]int{
		"sglang": {"prefill": 30000, "decode": 30000}, "vllm": {"prefill": 8000, "decode": 8000}, "llm-d": {"prefill": 8000, "decode": 8200},
	}[example]
	command := strings.Replace(s.manual("examples/sglang.yaml"), "sglang", example, 1)
	if example == "llm-d" {
		command = s.manual("examples/llm-d.yaml")
	}
	// Stand-ins have no weights, which would tell "main" from another revision.
	s.sh(command + " --set revision=v1 " + flags)
}

func (s *site) operate(command string) string {
	s.t.Helper()
	return s.sh("{ " + s.login + "\n} > /dev/null\n" + command)
}

// engines returns the stack's engine pods that still exist, by a name such as prefill-0.
func (s *site) engines() map[string]*pod {
	pods := map[string]*pod{}
	for _, p := range s.kubelet.all() {
		if p.now() != nil && p.containers[0].Name == "engine" {
			pods[strings.TrimPrefix(p.Name, "qwen-")] = p
		}
	}
	return pods
}

func (s *site) labelled() string {
	pods := s.engines()
	maps.DeleteFunc(pods, func(_ string, p *pod) bool {
		now := p.now()
		return now == nil || now.Labels["kvregistry_serving"] != "true"
	})
	return strings.Join(slices.Sorted(maps.Keys(pods)), " ")
}

func (s *site) awaitLabelled(pods string) {
	s.t.Helper()
	s.eventually("the labelled pods are "+pods, func() bool { return s.labelled() == pods })
}

func (s *site) served(name string) int {
	role, _, _ := strings.Cut(name, "-")
	return enginetest.Served(fmt.Sprint("http://", s.engines()[name].Status.PodIP, ":", s.enginePorts[role]))
}

var prompts atomic.Int64

// ask sends a new prompt each time, so that no router's cache of prefixes prefers an engine.
func ask(ctx context.Context) error {
	body := map[string]any{"model": "Qwen/Qwen3-8B", "prompt": fmt.Sprintf("%x", prompts.Add(1)*0x9e3779b97f4a7c1), "max_tokens": 8}
	status, reply := testkit.Send(ctx, http.MethodPost, "http://"+routerAddress+"/v1/completions", body)
	if status != http.StatusOK || !strings.Contains(reply, "decode") {
		return fmt.Errorf("%d %.200s", status, reply)
	}
	return nil
}

// round sends 40 requests, four at a time.
func (s *site) round() error {
	var clients errgroup.Group
	clients.SetLimit(4)
	for range 40 {
		clients.Go(func() error { return ask(s.t.Context()) })
	}
	return clients.Wait()
}

// awaitServing waits for a round in which every request is served, and none by the pods that are out.
func (s *site) awaitServing(out ...string) {
	s.t.Helper()
	var last error
	defer func() {
		if last != nil {
			s.t.Log("the last round:", last)
		}
	}()
	s.eventually(fmt.Sprint("the router serves without ", out), func() bool {
		before := map[string]int{}
		for _, name := range out {
			before[name] = s.served(name)
		}
		last = s.round()
		for name, count := range before {
			if got := s.served(name) - count; last == nil && (count < 0 || got != 0) {
				last = fmt.Errorf("%s got %d requests", name, got)
			}
		}
		return last == nil
	})
}

// wrongPairs counts them in all decoders so far.
func (s *site) wrongPairs() (n int) {
	for _, p := range s.kubelet.all() {
		if p.containers[0].Name == "engine" {
			n += strings.Count(p.containers[0].process.Log(), "a wrong pair\n")
		}
	}
	return n
}

// traffic runs four clients until stop, which returns how many requests they sent, and the errors.
func traffic(t *testing.T) (stop func() (sent int, failures []error)) {
	ctx, cancel := context.WithCancel(t.Context())
	var (
		clients  sync.WaitGroup
		mu       sync.Mutex
		sent     int
		failures []error
	)
	for range 4 {
		clients.Go(func() {
			for retry.Sleep(ctx, 20*time.Millisecond) {
				err := ask(t.Context())
				mu.Lock()
				sent++
				if err != nil {
					failures = append(failures, err)
				}
				mu.Unlock()
			}
		})
	}
	return func() (int, []error) {
		cancel()
		clients.Wait()
		return sent, failures
	}
}
