package manual_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

const clientsPage = root + "/docs/reference/clients.md"

// newFleet registers the engines that the manual's examples speak of, and returns the variables that lead to them.
// Each revision has four prefills on 192.0.2.10 and up, and four decoders on 192.0.2.20 and up.
func newFleet(t *testing.T, server string) []string {
	t.Helper()
	namespace := uuid.NewString()
	c, err := client.New(client.Options{Servers: []string{server}, Namespace: namespace})
	testkit.Check(t, err)
	defer c.Close()
	for role, firstHost := range map[engine.Role]int{engine.Prefill: 10, engine.Decode: 20} {
		for i := range 8 {
			host := fmt.Sprintf("192.0.2.%d", firstHost+i)
			_, err := c.Publish(t.Context(), fmt.Sprintf("%s-%d", role, i), &engine.Registration{
				BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: 300,
				Spec: engine.Spec{
					Role: role, Connector: engine.NIXL, Endpoint: "http://" + host + ":8000",
					Model: engine.Model{Name: "qwen3-8b", Revision: []string{"A", "B"}[i/4]},
				},
				Workers: []engine.Worker{{Host: host, Ports: map[string]int{"side_channel": 5600}}},
			})
			testkit.Check(t, err)
		}
	}
	return []string{"KVREGISTRY_SERVER=" + server, "KVREGISTRY_NAMESPACE=" + namespace}
}

// shellPrelude runs kvregistry's commands on the test's registry, and no other program but a few filters.
// An agent only plans its start. Commands that would listen, or dial an engine or a router, only parse their flags.
const shellPrelude = `
command_not_found_handle() { while read -r; do :; done; }
kvregistry() {
	case "$1 $*" in
	"agent "*" -- "*) set -- agent --dry-run "${@:2}" ;;
	"agent "* | "serve "* | "feed "*) set -- "$@" --help ;;
	esac
	KVREGISTRY_SERVER=$OLD KVREGISTRY_TOKEN= KVREGISTRY_TOKEN_FILE= KVREGISTRY_CA_CERT= "$BINARY" "$@" || echo "FAILED: kvregistry $*" >&2
}
kvregistry export backup-0.json
`

func TestTheShellExamplesRun(t *testing.T) {
	t.Parallel()
	server, filters, ran := registrytest.Serve(t).URL, t.TempDir(), 0
	for _, name := range []string{"date", "ls", "tail", "tr"} {
		path, err := exec.LookPath(name)
		testkit.Check(t, err)
		testkit.Check(t, os.Symlink(path, filepath.Join(filters, name)))
	}
	for _, page := range pages(t) {
		for i, script := range blocks(t, page, "sh") {
			if !strings.Contains(script, "kvregistry ") {
				continue
			}
			ran++
			t.Run(fmt.Sprintf("%s %d", filepath.Base(page), i+1), func(t *testing.T) {
				dir := t.TempDir()
				script = strings.ReplaceAll(script, "/etc/kvregistry/", "")
				cmd := exec.CommandContext(t.Context(), "bash", "-uc", shellPrelude+script+"wait")
				cmd.Dir = dir
				cmd.Env = append(newFleet(t, server), "PATH="+filters, "HOME="+dir, "BINARY="+registrytest.Binary(t), "OLD="+server, "NEW="+server)
				cmd.Env = append(cmd.Env, "REGISTRY_IMAGE=image")
				if out, err := cmd.CombinedOutput(); err != nil || strings.Contains(string(out), "FAILED") {
					t.Errorf("%s%v: %s", script, err, out)
				}
			})
		}
	}
	if ran < 20 {
		t.Errorf("found only %d examples", ran)
	}
}

func TestTheSpecFilesAreRead(t *testing.T) {
	t.Parallel()
	for page, revision := range map[string]string{"engines.md": "b968826", "reference/cli.md": "0123456"} {
		file := filepath.Join(t.TempDir(), "spec.yaml")
		testkit.Check(t, os.WriteFile(file, []byte(blocks(t, root+"/docs/"+page, "yaml")[0]), 0o600))
		args := []string{"agent", "--dry-run", "-f", file, "--role", "prefill", "--endpoint", "http://127.0.0.1:8100", "--", "./start"}
		if out, err := exec.Command(registrytest.Binary(t), args...).CombinedOutput(); err != nil || !strings.Contains(string(out), revision) {
			t.Errorf("%s: %v: %s", page, err, out)
		}
	}
}

// runProgram checks that the output has the comment that follows each print in the source.
func runProgram(t *testing.T, cmd *exec.Cmd, source string, commented *regexp.Regexp) {
	t.Helper()
	cmd.Env = append(cmd.Environ(), newFleet(t, registrytest.Serve(t).URL)...)
	out, err := cmd.CombinedOutput()
	wanted := commented.FindAllStringSubmatch(source, -1)
	if err != nil || len(wanted) < 3 {
		t.Fatalf("%v, with %d outputs to check: %s", err, len(wanted), out)
	}
	for _, want := range wanted {
		if !strings.Contains(string(out), want[1]) {
			t.Errorf("%s\nprinted no such thing:\n%s", want[0], out)
		}
	}
}

func TestThePythonExamplesRun(t *testing.T) {
	t.Parallel()
	source := strings.Join(blocks(t, clientsPage, "python"), "\n")
	cmd := exec.CommandContext(t.Context(), "python3", "-c", source)
	cmd.Env = append(os.Environ(), "PYTHONPATH="+root+"/python/src")
	runProgram(t, cmd, source, regexp.MustCompile(`print\(.*\)  # (.*)`))
}

const goProgram = `package main

import (
	"context"
	"fmt"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

func main() {
	if err := run(context.Background()); err != nil {
		panic(err)
	}
}

func run(ctx context.Context) error {
%s
	return nil
}
`

func TestTheGoExamplesRun(t *testing.T) {
	t.Parallel()
	source, file := strings.Join(blocks(t, clientsPage, "go"), "\n"), filepath.Join(t.TempDir(), "main.go")
	testkit.Check(t, os.WriteFile(file, fmt.Appendf(nil, goProgram, source), 0o600))
	runProgram(t, exec.CommandContext(t.Context(), "go", "run", file), source, regexp.MustCompile(`Println\(.*\) // (.*)`))
}
