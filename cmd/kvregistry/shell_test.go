package main

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// shell runs the real binary, outside the checkout, against a real registry.
type shell struct {
	*testing.T
	env      []string
	registry *registrytest.Server
	fleet    *enginetest.Fleet
}

func newShell(t *testing.T) *shell {
	t.Parallel()
	return shellOn(t, registrytest.Start(t, registrytest.Options{}))
}

func shellOn(t *testing.T, registry *registrytest.Server) *shell {
	return &shell{T: t, env: []string{"KVREGISTRY_SERVER=" + registry.URL}, registry: registry, fleet: enginetest.NewFleet(t, registry.URL)}
}

// with returns a shell that has more variables.
func (sh *shell) with(variables ...string) *shell {
	other := *sh
	other.env = slices.Concat(sh.env, variables)
	return &other
}

// transcript is what a command wrote, and how it exited.
type transcript struct {
	t              *testing.T
	args           []string
	stdout, stderr string
	code           int
}

// run fails the test unless the command exits with code.
func (sh *shell) run(code int, args ...string) transcript {
	sh.Helper()
	return sh.start("", args...).wait().exited(code)
}

func (tr transcript) String() string {
	return fmt.Sprintf("kvregistry %q exited with %d\nstdout:\n%sstderr:\n%s", tr.args, tr.code, tr.stdout, tr.stderr)
}

func (tr transcript) exited(code int) transcript {
	tr.t.Helper()
	if tr.code != code {
		tr.t.Fatalf("want exit status %d, but %v", code, tr)
	}
	return tr
}

// prints checks standard output against regular expressions.
func (tr transcript) prints(patterns ...string) transcript {
	tr.t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(tr.stdout) {
			tr.t.Errorf("want %q on stdout, but %v", pattern, tr)
		}
	}
	return tr
}

func (tr transcript) printsOnly(words ...string) {
	tr.t.Helper()
	if !slices.Equal(strings.Fields(tr.stdout), words) {
		tr.t.Errorf("want just %q, but %v", words, tr)
	}
}

func (tr transcript) remarks(texts ...string) transcript {
	tr.t.Helper()
	for _, text := range texts {
		if !strings.Contains(tr.stderr, text) {
			tr.t.Errorf("want %q on stderr, but %v", text, tr)
		}
	}
	return tr
}

func (tr transcript) decode(v any) {
	tr.t.Helper()
	if err := json.Unmarshal([]byte(tr.stdout), v); err != nil {
		tr.t.Fatalf("%v: %v", err, tr)
	}
}

// job is a command in the background. It is killed when the test ends.
type job struct {
	child *testkit.Child
	t     *testing.T
	args  []string
	dir   string
}

func (sh *shell) start(stdin string, args ...string) *job {
	return sh.startReading(testkit.WriteFile(sh, sh.TempDir(), "stdin", stdin), args...)
}

// startReading takes standard input from a file or a terminal, and keeps the two output streams apart.
func (sh *shell) startReading(stdin string, args ...string) *job {
	const script = `cd "$1" && exec <"$2" >stdout 2>stderr && shift 2 && exec "$@"`
	dir := sh.TempDir()
	command := append([]string{"sh", "-c", script, "sh", dir, stdin, registrytest.Binary(sh)}, args...)
	return &job{testkit.Run(sh, sh.env, command...), sh.T, args, dir}
}

// transcript has what the job has written so far, and no exit status.
func (j *job) transcript() transcript {
	stdout, _ := os.ReadFile(filepath.Join(j.dir, "stdout"))
	stderr, _ := os.ReadFile(filepath.Join(j.dir, "stderr"))
	return transcript{j.t, j.args, string(stdout), string(stderr), -1}
}

// await waits until the job has written text to either stream.
func (j *job) await(text string) *job {
	j.t.Helper()
	for deadline := time.Now().Add(2 * testkit.WaitTimeout); ; time.Sleep(20 * time.Millisecond) {
		if tr := j.transcript(); strings.Contains(tr.stdout+tr.stderr, text) {
			return j
		} else if time.Now().After(deadline) {
			j.t.Fatalf("gave up waiting for %q: %v", text, tr)
		}
	}
}

func (j *job) wait() transcript {
	code := j.child.Wait()
	tr := j.transcript()
	tr.code = code
	return tr
}

func (j *job) signal(sig syscall.Signal) transcript {
	j.child.Signal(sig)
	return j.wait()
}

// publish registers a complete boot for five minutes. Its worker i has port 5600+i.
func (sh *shell) publish(name string, role engine.Role, tp int, host string, changes ...func(*engine.Registration)) engine.Summary {
	sh.Helper()
	r := engine.Registration{BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: 300, Spec: engine.Spec{
		Role: role, Connector: engine.NIXL, Endpoint: "http://" + name + ".example:8000",
		Model: engine.Model{Name: "org/model", Layers: 4, KVHeads: 8}, Parallel: engine.Parallel{TP: tp},
	}}
	for i := range tp {
		r.Workers = append(r.Workers, engine.Worker{
			Rank: engine.Rank{TP: i}, Host: host, Ports: map[string]int{"side_channel": 5600 + i},
			EngineID: "id-" + r.BootID, KVBaseAddrs: []engine.Address{0x7f3a00000000},
		})
	}
	for _, change := range changes {
		change(&r)
	}
	registered, err := sh.fleet.Publish(sh.Context(), name, &r)
	testkit.Check(sh, err)
	return registered.Engine
}
