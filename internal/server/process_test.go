package server_test

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

const (
	lease        = "c1d2a7f0-3e55-4a8e-8a0b-5b1f0c9e7d42"
	registration = `{"boot_id": "7b0c6a1e-52f4-4c0b-9d53-0f6f3d6f2a11", "lease": "` + lease + `", "ttl_seconds": 300, "role": "prefill",
		"model": {"name": "m"}, "workers": [{"host": "node", "ports": {"rpc": 1}, "kv_base_addrs": ["0xabc"]}]}`
	namespace = "/v1/namespaces/default"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// ask returns a reply's status and body, or the error's text.
func ask(method, url, body, token string) string {
	req, _ := http.NewRequest(method, url, strings.NewReader(body))
	req.Header.Set("Authorization", "Bearer "+token)
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if err != nil {
		return err.Error()
	}
	return resp.Status + " " + string(text)
}

func expect(t *testing.T, got, pattern string) {
	t.Helper()
	if !regexp.MustCompile("(?s)" + pattern).MatchString(got) {
		t.Errorf("want %s, got: %s", pattern, got)
	}
}

func TestStoppingEndsStreamsCleanlyAndRevokesNoLease(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	p := registrytest.Serve(t, "--data-dir", dir)
	expect(t, ask(http.MethodPut, p.URL+namespace+"/engines/p", registration, ""), "^200")
	watch, wait := make(chan string), make(chan string)
	go func() { watch <- ask(http.MethodGet, p.URL+namespace+"/watch", "", "") }()
	go func() { wait <- ask(http.MethodGet, p.URL+namespace+"/engines/q/workers?wait=60s", "", "") }()
	testkit.Eventually(t, "both requests are open", func() bool {
		metrics := ask(http.MethodGet, p.URL+"/metrics", "", "")
		return strings.Contains(metrics, "kvregistry_watchers 1") && strings.Contains(metrics, "kvregistry_waiting_lookups 1")
	})
	check(t, p.Terminate())
	expect(t, <-watch, `^200.*event: snapshot.*\n\n$`)
	expect(t, <-wait, "^503.*shutting down")
	for line := range strings.Lines(p.Log()) {
		var entry struct{ Level, Message string }
		if err := json.Unmarshal([]byte(line), &entry); err != nil ||
			entry.Level == "error" && !strings.Contains(entry.Message, "unreachable") {
			t.Errorf("a noisy log line: %s", line)
		}
	}

	for range 2 { // after SIGTERM, then after kill -9
		p = registrytest.Serve(t, "--data-dir", dir)
		expect(t, ask(http.MethodPost, p.URL+namespace+"/leases/"+lease+"/renew", "", ""), "^200")
		expect(t, ask(http.MethodGet, p.URL+namespace+"/engines/p/workers", "", ""), `^200.*"0xabc"`)
		p.Kill()
	}
}

func TestTheEmbeddedEtcdOpensNoPort(t *testing.T) {
	t.Parallel()
	if _, err := os.Stat("/proc/self/fd"); err != nil {
		t.Skip("sockets are counted through Linux's /proc")
	}
	p := registrytest.Serve(t)
	files, _ := filepath.Glob("/proc/" + strconv.Itoa(p.Cmd.Process.Pid) + "/fd/*")
	sockets := 0
	for _, file := range files {
		if target, _ := os.Readlink(file); strings.HasPrefix(target, "socket:") {
			sockets++
		}
	}
	if sockets != 1 {
		t.Errorf("the server has %d sockets, not just its listener", sockets)
	}
}

func TestBadFlagsAreRefusedWithTheWayOut(t *testing.T) {
	t.Parallel()
	taken := t.TempDir()
	running := registrytest.Serve(t, "--data-dir", taken)
	for args, want := range map[string]string{
		"--listen 0.0.0.0:0":  "--tokens FILE.*--insecure",
		"--listen :0":         "--tls-cert.*--plain-http",
		"--listen 7600":       "want HOST:PORT",
		"--data-dir " + taken: "another kvregistry is using.*another --data-dir",
		"--listen " + strings.TrimPrefix(running.URL, "http://"): "in use.*another --listen",
		"--tokens absent.yaml":                          "absent.yaml",
		"--tls-cert a.pem":                              "--tls-key",
		"--plain-http --tls-cert a.pem --tls-key a.key": "contradicts",
		"--etcd-user me":                                "--etcd-password-file",
		"--cache-bytes 0":                               "positive size",
		"--cache-entries -1":                            "whole number",
		"--settle 15":                                   "with a unit",
		"--log-level loud":                              `"loud"`,
		"--pprof 0.0.0.0:0":                             "loopback",
		"--etcd-ca a.pem":                               "--etcd-endpoints",
		"--etcd-quota-bytes 1":                          "--etcd-endpoints.*--quota-bytes",
	} {
		ctx, cancel := context.WithTimeout(t.Context(), testkit.WaitTimeout)
		cmd := exec.CommandContext(ctx, registrytest.Binary(t), strings.Fields("serve --listen 127.0.0.1:0 "+args)...)
		cmd.Dir = t.TempDir()
		out, err := cmd.CombinedOutput()
		cancel()
		expect(t, string(out), want)
		if err == nil {
			t.Errorf("%s was accepted", args)
		}
	}
}

func TestATokenFromTheCommandOpensTheServer(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "tokens.yaml")
	out, err := exec.Command(registrytest.Binary(t), "token", "--file", file, "--name", "nodes", "--role", "worker").Output()
	check(t, err)
	p := registrytest.Serve(t, "--tokens", file, "--max-payload-bytes", "1KiB", "--cache-bytes", "2MiB", "--pprof", "127.0.0.1:0")
	secret := strings.TrimSpace(string(out))
	expect(t, ask(http.MethodPut, p.URL+namespace+"/engines/p", registration, "wrong"), "^401")
	expect(t, ask(http.MethodPut, p.URL+namespace+"/engines/p", registration, secret), "^200")
	expect(t, ask(http.MethodGet, p.URL+"/v1/status", "", secret), `"max_bytes":2097152`)
	expect(t, ask(http.MethodGet, p.URL+"/debug/pprof/", "", secret), "^404")
	expect(t, ask(http.MethodGet, regexp.MustCompile(`http://[^"]+/debug/pprof/`).FindString(p.Log()), "", ""), "^200.*goroutine")
}
