package server_test

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/server"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/registry"
)

var recordFrom = flag.String("record", "", "record the fixture of the release that has this `binary`")

const (
	team = "/v1/namespaces/team"
	// forever keeps a fixture's history and events from ageing out.
	forever = 200 * 365 * 24 * time.Hour
)

type object = map[string]any

// recording is what a release's server was sent, and what it answered just before it stopped.
type recording struct {
	// Tokens has the secrets of tokens.yaml, by role.
	Tokens                  map[string]string
	Live, Ended, Superseded []boot
	// Replies are by path.
	Replies object
}

// boot is one registration.
type boot struct {
	Path string
	Body object
}

func (b boot) lease() string { return path.Join(b.Path, "../../leases", b.Body["lease"].(string)) }

// fixture is a copy of what one release stored.
type fixture struct {
	recording
	dir     string
	options registrytest.Options
}

func unpack(t *testing.T, dir string) *fixture {
	work := t.TempDir()
	run(t, "tar", "-xzf", filepath.Join(dir, "data.tar.gz"), "--no-same-owner", "-C", work)
	f := &fixture{dir: dir, options: registrytest.Options{
		TokenFile: filepath.Join(dir, "tokens.yaml"), Registry: registry.Options{DataDir: filepath.Join(work, "data"), Retention: forever},
	}}
	decode(t, testkit.ReadFile(t, filepath.Join(work, "recording.json")), &f.recording)
	return f
}

func (f *fixture) serve(t *testing.T) caller {
	return caller{t, registrytest.Start(t, f.options).URL, f.Tokens["admin"]}
}

func TestWhatReleasesStoredOpensWhole(t *testing.T) {
	if *recordFrom != "" {
		record(t, *recordFrom)
	}
	t.Parallel()
	today := caller{t: t, url: registrytest.Start(t, registrytest.Options{}).URL}.format("format")
	for format := 1; format <= today; format++ {
		dir := fmt.Sprint("testdata/format-", format)
		if _, err := os.Stat(dir); format == today && err != nil {
			break // No release has written today's format yet.
		}
		t.Run(filepath.Base(dir), func(t *testing.T) {
			t.Parallel()
			f := unpack(t, dir)
			c := f.serve(t)
			for path, released := range f.Replies {
				if format >= 3 && strings.Contains(path, "/events") {
					checkEventsGoOn(c, path, released.(object))
					continue
				}
				checkSame(t, path, released, c.call(http.StatusOK, http.MethodGet, path, nil))
			}
			if stored := c.format("stored_format"); stored != today {
				t.Errorf("the stored format is %d, want %d", stored, today)
			}
			export := c.call(http.StatusOK, http.MethodGet, "/v1/export", nil)
			if format > 1 { // The release of format 1 had no export.
				var released object
				decode(t, testkit.ReadFile(t, filepath.Join(dir, "export.json")), &released)
				checkSame(t, "the export", released, export)
				export = released
			}
			f.checkTokens(c)
			f.checkOldProcesses(c)
			f.checkImport(t, export)
		})
	}
}

// checkEventsGoOn requires the release's events, and after its cursor only the outage that began when its server stopped.
func checkEventsGoOn(c caller, path string, released object) {
	route, _, _ := strings.Cut(path, "?")
	var later []any
	testkit.Eventually(c.t, "the outage is stored", func() bool {
		later = c.call(http.StatusOK, http.MethodGet, fmt.Sprint(route, "?cursor=", released["cursor"]), nil)["events"].([]any)
		return len(later) > 0
	})
	checkSame(c.t, "the events after the cursor", []any{object{"kind": "outage"}}, later)
	checkSame(c.t, path, slices.Concat(released["events"].([]any), later), c.call(http.StatusOK, http.MethodGet, path, nil)["events"])
}

func (f *fixture) checkTokens(c caller) {
	c.token = ""
	c.refuses("unauthenticated", http.MethodGet, team+"/engines/p", nil)
	c.token = f.Tokens["router"]
	c.call(http.StatusOK, http.MethodGet, team+"/engines/p", nil)
	c.refuses("forbidden", http.MethodGet, team+"/engines/p/workers", nil)
	c.refuses("forbidden", http.MethodGet, team+"-2/engines", nil)
	c.token = f.Tokens["worker"]
	c.call(http.StatusOK, http.MethodGet, team+"/engines/p/workers", nil)
	c.refuses("forbidden", http.MethodDelete, team+"/engines/p", nil)
}

// checkOldProcesses renews and republishes as the processes that outlived the upgrade do.
func (f *fixture) checkOldProcesses(c caller) {
	for _, b := range f.Live {
		renewed := c.call(http.StatusOK, http.MethodPost, b.lease()+"/renew", nil)
		checkSame(c.t, b.lease(), object{"ttl_seconds": b.Body["ttl_seconds"], "seq": b.Body["seq"]}, renewed)
		// The version is in the summary, and peers drop an engine when it changes.
		checkSame(c.t, b.Path, f.Replies[b.Path], c.call(http.StatusOK, http.MethodPut, b.Path, b.Body)["engine"])
	}
	f.checkFences(c)
}

func (f *fixture) checkFences(c caller) {
	for _, b := range f.Superseded {
		delete(b.Body, "generation") // The stored digest alone must refuse it.
		c.refuses("superseded", http.MethodPut, b.Path, b.Body)
		c.refuses("lease_not_found", http.MethodPost, b.lease()+"/renew", nil)
	}
	for _, b := range f.Ended {
		c.refuses("down", http.MethodPut, b.Path, b.Body)
	}
	next := newBoot("sticky", "prefill", nil)
	restarted := c.call(http.StatusOK, http.MethodPut, next.Path, next.Body)
	checkSame(c.t, next.Path, object{"state": "draining", "reason": "new driver"}, restarted["engine"])
}

// checkImport restores an export to an empty registry, to which the live engines then return.
func (f *fixture) checkImport(t *testing.T, export object) {
	f.options.Registry.DataDir = t.TempDir()
	c := f.serve(t)
	c.call(http.StatusOK, http.MethodPost, "/v1/import", export)
	for _, b := range f.Live {
		c.call(http.StatusOK, http.MethodPut, b.Path, b.Body)
	}
	checkSame(t, "the imported export", export, c.call(http.StatusOK, http.MethodGet, "/v1/export", nil))
	f.checkFences(c)
}

func TestAServerThatCannotServeMigratesNothing(t *testing.T) {
	t.Parallel()
	taken, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	defer taken.Close()
	f := unpack(t, "testdata/format-2")
	for want, spoil := range map[string]func(*server.Config){
		"another --listen": func(c *server.Config) { c.Listen = taken.Addr().String() },
		"absent.yaml":      func(c *server.Config) { c.TokenFile = "absent.yaml" },
		"absent.pem":       func(c *server.Config) { c.TLSCert, c.TLSKey = "absent.pem", "absent.pem" },
		"--pprof":          func(c *server.Config) { c.Pprof = taken.Addr().String() },
	} {
		config := f.options
		config.Listen = "127.0.0.1:0"
		spoil(&config)
		expect(t, fmt.Sprint(server.Run(t.Context(), config, func(string) { t.Fatal("it serves") })), want)
	}
	conn, err := etcd.Embed(t.Context(), etcd.EmbedOptions{Dir: f.options.Registry.DataDir})
	check(t, err)
	defer conn.Close()
	head, err := conn.KV.Get(t.Context(), "/kvregistry/view/head")
	check(t, err)
	expect(t, string(head.Kvs[0].Value), `"format":2`)
}

func TestForeignDataIsRefusedWithTheWayOut(t *testing.T) {
	t.Parallel()
	config := server.Config{Listen: "127.0.0.1:0", Registry: registry.Options{DataDir: t.TempDir()}}
	conn, err := etcd.Embed(t.Context(), etcd.EmbedOptions{Dir: config.Registry.DataDir})
	check(t, err)
	_, err = conn.KV.Put(t.Context(), "/kvregistry/view/head", "something else")
	conn.Close()
	check(t, err)
	expect(t, fmt.Sprint(server.Run(t.Context(), config, func(string) { t.Fatal("it serves") })), "another --etcd-prefix")
}

// differences lists where today's JSON departs from a release's. It may only add fields.
func differences(at string, released, today any) (found []string) {
	switch want := released.(type) {
	case object:
		if got, ok := today.(object); ok {
			for key := range want {
				// These follow the clock.
				if !slices.Contains([]string{"remaining_seconds", "exported_at", "epoch"}, key) {
					found = append(found, differences(at+"."+key, want[key], got[key])...)
				}
			}
			return found
		}
	case []any:
		if got, ok := today.([]any); ok && len(got) == len(want) {
			for i := range want {
				found = append(found, differences(fmt.Sprintf("%s[%d]", at, i), want[i], got[i])...)
			}
			return found
		}
	default:
		if released == today {
			return nil
		}
	}
	return []string{fmt.Sprintf("%s was %.100s, and is %.100s", at, fmt.Sprint(released), fmt.Sprint(today))}
}

func checkSame(t *testing.T, what string, released, today any) {
	t.Helper()
	if found := differences(what, released, today); len(found) > 0 {
		t.Errorf("%d differences, among them:\n%s", len(found), strings.Join(found[:min(len(found), 10)], "\n"))
	}
}

func TestOnlyANewFieldIsNoDifference(t *testing.T) {
	for edited, want := range map[string]string{
		`{"a": [{"b": 18446744073709551615, "new": 1}], "c": {}}`: "^$",
		`{"a": [{"b": 18446744073709551614}], "c": {}}`:           `^\.a\[0\]\.b was`,
		`{"a": [{"b": 18446744073709551615}, {}], "c": {}}`:       `^\.a was`,
		`{"a": [{"b": 18446744073709551615}]}`:                    `^\.c was`,
	} {
		var released, today object
		decode(t, `{"a": [{"b": 18446744073709551615}], "c": {}}`, &released)
		decode(t, edited, &today)
		expect(t, strings.Join(differences("", released, today), "\n"), want)
	}
}

// caller speaks plain JSON, since today's Go types would hide a field that they have lost.
type caller struct {
	t          *testing.T
	url, token string
}

func (c caller) send(method, path string, body object) (status int, reply object) {
	c.t.Helper()
	var sent bytes.Buffer
	if body != nil {
		check(c.t, json.NewEncoder(&sent).Encode(body))
	}
	req, err := http.NewRequestWithContext(c.t.Context(), method, c.url+path, &sent)
	check(c.t, err)
	req.Header.Set("Authorization", "Bearer "+c.token)
	resp, err := http.DefaultClient.Do(req)
	check(c.t, err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	check(c.t, err)
	if len(text) > 0 {
		decode(c.t, string(text), &reply)
	}
	return resp.StatusCode, reply
}

func (c caller) call(want int, method, path string, body object) object {
	c.t.Helper()
	status, reply := c.send(method, path, body)
	if status != want {
		c.t.Fatalf("%s %s answered %d, want %d: %.300s", method, path, status, want, fmt.Sprint(reply))
	}
	return reply
}

func (c caller) refuses(code, method, path string, body object) {
	c.t.Helper()
	if status, reply := c.send(method, path, body); reply["code"] != code {
		c.t.Errorf("%s %s answered %d %v, want %s", method, path, status, reply["code"], code)
	}
}

// format returns one of the status's two format numbers.
func (c caller) format(field string) int {
	n, err := c.call(http.StatusOK, http.MethodGet, "/v1/status", nil)[field].(json.Number).Int64()
	check(c.t, err)
	return int(n)
}

// decode keeps numbers as they were written.
func decode(t *testing.T, text string, v any) {
	t.Helper()
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	check(t, decoder.Decode(v))
}

// run returns the standard output of a command that must succeed.
func run(t *testing.T, command ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%q: %v\n%s", command, err, &stderr)
	}
	return strings.TrimSpace(string(out))
}
