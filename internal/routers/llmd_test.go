package routers

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.yaml.in/yaml/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

func openLLMD(t *testing.T, name, content string) (Router, string) {
	path := testkit.WriteFile(t, t.TempDir(), name, content)
	f, err := NewLLMD(LLMDOptions{Path: path, Namespace: "team", Owner: "us", Log: slog.New(slog.DiscardHandler)})
	testkit.Check(t, err)
	return f, path
}

func target(name, url string) Target {
	return Target{URL: url, Role: engine.Both, Boots: Boots{{name, "b", 1}}}
}

// entriesOf reads the file without our types, so that a port that is no string shows.
func entriesOf(t *testing.T, path string) []map[string]any {
	var doc struct{ Endpoints []map[string]any }
	text, _ := os.ReadFile(path)
	testkit.Check(t, yaml.Unmarshal(text, &doc))
	return doc.Endpoints
}

func TestTheDiscoveryFileHasValidEntriesOnlyAndKeepsOthers(t *testing.T) {
	for _, name := range []string{"endpoints.yaml", "endpoints.json"} {
		f, path := openLLMD(t, name, `{"endpoints": [{"name": "static", "namespace": "team", "address": "192.0.2.99", "port": "80", "weight": 2}]}`)
		good := target("1e3", "https://192.0.2.10/v1")
		good.Labels = map[string]string{"note": "a: b\n- c", llmdRoleLabel: "wrong"}
		progress := f.Sync(t.Context(), []Target{
			good, target("v6", "http://[2001:db8::1]:80"), target("dns", "http://node-1:80"), target("static", "http://192.0.2.11:80"), target("same", "http://192.0.2.99"),
		})
		want := []map[string]any{
			{"name": "static", "namespace": "team", "address": "192.0.2.99", "port": "80", "weight": 2},
			{"name": "1e3", "namespace": "team", "address": "192.0.2.10", "port": "443", "labels": map[string]any{
				"note": "a: b\n- c", "llm-d.ai/role": "prefill-decode",
				"kvregistry_owner": "us", "kvregistry_boots": "1e3/b/1", "kvregistry_endpoint": "https://192.0.2.10/v1",
			}},
		}
		if diff := cmp.Diff(want, entriesOf(t, path)); diff != "" {
			t.Errorf("%s:\n%s", name, diff)
		}
		if text := errors.Join(progress.Problems...); len(progress.Problems) != 4 || !strings.Contains(text.Error(), "engine dns at http://node-1:80 is left out: llm-d takes only an IPv4") {
			t.Errorf("%s: the problems are %v", name, text)
		}
	}
}

func TestTheDiscoveryFileIsReplacedWholeAndOnlyOnAChange(t *testing.T) {
	f, path := openLLMD(t, "endpoints.yaml", "")
	syncTo := func(targets ...Target) os.FileInfo {
		f.Sync(t.Context(), targets)
		info, _ := os.Stat(path)
		return info
	}
	first := syncTo(target("a", "http://192.0.2.10:80"))
	recalled, err := f.Recall(t.Context())
	if err != nil || !os.SameFile(first, syncTo(recalled...)) {
		t.Errorf("the file was written again for %+v, %v", recalled, err)
	}
	if os.SameFile(first, syncTo()) {
		t.Error("the file was changed in place")
	}
	text, _ := os.ReadFile(path)
	if files, _ := os.ReadDir(filepath.Dir(path)); len(files) != 1 || string(text) != "endpoints: []\n" {
		t.Errorf("the directory has %v, and the file %q", files, text)
	}
}

func TestTheDiscoveryFileStaysWithinItsLimit(t *testing.T) {
	f, path := openLLMD(t, "endpoints.json", "")
	targets := make([]Target, 200)
	for i := range targets {
		targets[i] = target(fmt.Sprint("e", i), fmt.Sprint("http://192.0.2.10:", 1000+i))
		targets[i].Labels = map[string]string{"long": strings.Repeat("x", 10000)}
	}
	progress := f.Sync(t.Context(), targets)
	if info, _ := os.Stat(path); info.Size() > llmdMaxBytes || info.Size() < llmdMaxBytes*9/10 || len(progress.Problems) == 0 {
		t.Errorf("the file has %d bytes, and the problems are %v", info.Size(), progress.Problems)
	}
}

func TestTheLLMDFeedKeepsItsFileThroughARestartInAnOutage(t *testing.T) {
	r := newRig(t)
	path := filepath.Join(t.TempDir(), "endpoints.yaml")
	reg := r.publish("a", boot("192.0.2.10"))
	feed := r.fleet.Run("feed", "llm-d", path)
	testkit.Eventually(t, "the file has the engine", func() bool { return len(entriesOf(t, path)) == 1 })
	r.registry.Stop()
	if code := feed.Terminate(); code != 0 {
		t.Errorf("exit %d", code)
	}
	feed = r.fleet.Run("feed", "llm-d", path, "--interval", "10ms")
	feed.Await("the watch is broken")
	r.registry.Restart()
	feed.Await("the watch is connected")
	if strings.Contains(feed.Output(), "wrote") || len(entriesOf(t, path)) != 1 {
		t.Fatalf("the file changed to %v", entriesOf(t, path))
	}
	testkit.Check(t, r.fleet.Release(t.Context(), reg.Lease, engine.ReasonStopped))
	testkit.Eventually(t, "the file is empty", func() bool { return len(entriesOf(t, path)) == 0 })
}
