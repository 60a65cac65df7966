package client_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/uuid"
	"github.com/rs/zerolog"
	"go.uber.org/goleak"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/server"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// TestMain starts the registry that the examples use, and that tests share
// through namespaces of their own.
func TestMain(m *testing.M) {
	if slices.Contains(os.Args, "-test.fuzzworker") {
		os.Exit(m.Run())
	}
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "KVREGISTRY_") && name != "KVREGISTRY_TEST_BINARY" {
			os.Unsetenv(name)
		}
	}
	dir, err := os.MkdirTemp("", "kvregistry-client-")
	if err != nil {
		log.Fatal(err)
	}
	config := server.Config{Listen: "127.0.0.1:0", Log: zerolog.Nop()}
	config.Registry.DataDir = dir
	ctx, stop := context.WithCancel(context.Background())
	listening := make(chan string, 1)
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := server.Run(ctx, config, func(url string) { listening <- url }); err != nil {
			log.Fatal(err)
		}
	})
	os.Setenv("KVREGISTRY_SERVER", <-listening)

	code := m.Run()
	stop()
	serving.Wait()
	os.RemoveAll(dir)
	// A fuzzing run leaves the runtime's own signal loop behind.
	if err := goleak.Find(goleak.IgnoreAnyFunction("os/signal.NotifyContext.func1")); code == 0 && err != nil {
		log.Fatal(err)
	}
	os.Exit(code)
}

func sharedURL() string { return os.Getenv("KVREGISTRY_SERVER") }

// namespaces gives each run of a test its own, so that -count works.
var namespaces sync.Map

// connect returns a client in the test's namespace, by default on the shared registry.
func connect(t testing.TB, servers ...string) *client.Client {
	t.Helper()
	namespace, _ := namespaces.LoadOrStore(t, uuid.NewString())
	c := must(client.New(client.Options{Servers: servers, Namespace: namespace.(string)}))(t)
	t.Cleanup(c.Close)
	return c
}

func must[T any](v T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		testkit.Check(t, err)
		return v
	}
}

func read[T any](v T, _ client.Freshness, err error) func(testing.TB) T { return must(v, err) }

func wantCode(t testing.TB, err error, code engine.Code) {
	t.Helper()
	if engine.CodeOf(err) != code {
		t.Fatalf("got %v, want %s", err, code)
	}
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

// waitContext has a deadline that only a failing test reaches.
func waitContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*testkit.WaitTimeout)
	t.Cleanup(cancel)
	return ctx
}

// newBoot is a complete boot whose worker i has the address base+i.
func newBoot(role engine.Role, tp int, base engine.Address) engine.Registration {
	r := engine.Registration{BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: 300, Spec: engine.Spec{
		Role: role, Connector: engine.NIXL, Endpoint: "http://" + uuid.NewString() + ".example:8000",
		Model: engine.Model{Name: "m", Layers: 4, KVHeads: 8}, Parallel: engine.Parallel{TP: tp},
	}}
	for i := range tp {
		r.Workers = append(r.Workers, engine.Worker{
			Rank: engine.Rank{TP: i}, Host: "192.0.2.10", Ports: map[string]int{"side_channel": 5600 + i},
			EngineID: "id-" + r.BootID, KVBaseAddrs: []engine.Address{base + engine.Address(i)},
		})
	}
	return r
}

// publish registers once, and renews nothing.
func publish(t testing.TB, c *client.Client, name string, r engine.Registration) engine.Summary {
	t.Helper()
	return must(c.Publish(t.Context(), name, &r))(t).Engine
}

func register(t testing.TB, c *client.Client, name string, r engine.Registration) *client.Registration {
	t.Helper()
	reg := must(c.Register(waitContext(t), name, r))(t)
	t.Cleanup(reg.Abandon)
	return reg
}

func awaitState(t testing.TB, c *client.Client, name string, state engine.State) (s *engine.Summary) {
	t.Helper()
	testkit.Eventually(t, fmt.Sprint(name, " is ", state), func() bool {
		s, _, _ = c.Get(t.Context(), name)
		return s != nil && s.State == state
	})
	return s
}

// callLog records callbacks.
type callLog[T any] struct {
	mu      sync.Mutex
	entries []T
}

func (j *callLog[T]) add(entry T) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.entries = append(j.entries, entry)
}

func (j *callLog[T]) all() []T {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.entries)
}

func (j *callLog[T]) await(t testing.TB, n int) []T {
	t.Helper()
	testkit.Eventually(t, fmt.Sprint("there are ", n, " callbacks"), func() bool { return len(j.all()) >= n })
	return j.all()
}

// watchTable returns a synced table, and its changes as "name state reason".
func watchTable(t testing.TB, c *client.Client) (*client.Table, *callLog[string]) {
	t.Helper()
	changes := &callLog[string]{}
	table := c.NewTable(client.TableOptions{OnChange: func(s engine.Summary) {
		changes.add(strings.TrimSpace(fmt.Sprintf("%s %s %s", s.Name, s.State, s.Reason)))
	}})
	t.Cleanup(table.Close)
	testkit.Check(t, table.Wait(waitContext(t)))
	return table, changes
}
