package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// shell runs the real binary, outside the checkout, against a real registry.
type shell struct {
	*testing.T
	env      []string
	registry *registrytest.Server
	client   *client.Client
}

func newShell(t *testing.T) *shell {
	t.Parallel()
	return shellOn(t, registrytest.Start(t, registrytest.Options{}))
}

func shellOn(t *testing.T, registry *registrytest.Server) *shell {
	c, err := client.New(client.Options{Servers: []string{registry.URL}, Namespace: "default"})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return &shell{T: t, env: []string{"KVREGISTRY_SERVER=" + registry.URL}, registry: registry, client: c}
}

// with returns a shell that has more variables.
func (sh *shell) with(variables ...string) *shell {
	other := *sh
	other.env = slices.Concat(sh.env, variables)
	return &other
}

func (sh *shell) command(args ...string) *exec.Cmd {
	binary := registrytest.Binary(sh)
	ctx, cancel := context.WithTimeout(context.Background(), 4*registrytest.Patience)
	sh.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, binary, args...)
	cmd.Env, cmd.Dir = sh.env, sh.TempDir()
	return cmd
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
	var stdout, stderr bytes.Buffer
	cmd := sh.command(args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		sh.Fatal(err)
	}
	return transcript{sh.T, args, stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}.exited(code)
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
	*exec.Cmd
	sh             *shell
	stdout, stderr *os.File
}

func (sh *shell) start(stdin string, args ...string) *job {
	cmd := sh.command(args...)
	cmd.Stdin = strings.NewReader(stdin)
	return sh.launch(cmd)
}

func (sh *shell) launch(cmd *exec.Cmd) *job {
	j := &job{Cmd: cmd, sh: sh}
	dir := sh.TempDir()
	for name, file := range map[string]**os.File{"stdout": &j.stdout, "stderr": &j.stderr} {
		f, err := os.Create(filepath.Join(dir, name))
		if err != nil {
			sh.Fatal(err)
		}
		sh.Cleanup(func() { f.Close() })
		*file = f
	}
	cmd.Stdout, cmd.Stderr = j.stdout, j.stderr
	if err := cmd.Start(); err != nil {
		sh.Fatal(err)
	}
	sh.Cleanup(func() { j.signal(os.Kill) })
	return j
}

func (j *job) transcript() transcript {
	stdout, _ := os.ReadFile(j.stdout.Name())
	stderr, _ := os.ReadFile(j.stderr.Name())
	return transcript{j.sh.T, j.Args[1:], string(stdout), string(stderr), j.ProcessState.ExitCode()}
}

// await waits until the job has written text to either stream.
func (j *job) await(text string) *job {
	j.sh.Helper()
	for deadline := time.Now().Add(2 * registrytest.Patience); ; time.Sleep(20 * time.Millisecond) {
		if tr := j.transcript(); strings.Contains(tr.stdout+tr.stderr, text) {
			return j
		} else if time.Now().After(deadline) {
			j.sh.Fatalf("gave up waiting for %q: %v", text, tr)
		}
	}
}

func (j *job) wait() transcript {
	_ = j.Wait() // The transcript has the exit status.
	return j.transcript()
}

func (j *job) signal(sig os.Signal) transcript {
	_ = j.Process.Signal(sig) // It may have exited.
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
	registered, err := sh.client.Publish(sh.Context(), name, &r)
	if err != nil {
		sh.Fatal(err)
	}
	return registered.Engine
}

func (sh *shell) awaitState(name string, state engine.State) (s *engine.Summary) {
	sh.Helper()
	registrytest.Eventually(sh, fmt.Sprint(name, " is ", state), func() bool {
		s, _, _ = sh.client.Get(sh.Context(), name)
		return s != nil && s.State == state
	})
	return s
}
