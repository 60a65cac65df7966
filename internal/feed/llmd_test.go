package feed_test

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

type llmdEntry struct {
	Name, Address, Port string
	Labels              map[string]string
}

func entriesOf(t *testing.T, path string) []llmdEntry {
	var doc struct{ Endpoints []llmdEntry }
	text, _ := os.ReadFile(path)
	testkit.Check(t, yaml.Unmarshal(text, &doc))
	return doc.Endpoints
}

func TestLLMDGetsPoolsAndNoLoneDecoder(t *testing.T) {
	r := newRig(t)
	path := filepath.Join(t.TempDir(), "endpoints.yaml")
	for i, name := range []string{"pA1", "dA1", "pB1", "dB1", "dC1", "pAx", "dAx"} {
		reg := boot(name)
		reg.Spec = feed.Named(name)
		reg.Endpoint = fmt.Sprint("http://192.0.2.", i+1)
		r.publish(name, reg)
	}
	for _, test := range []struct{ pairing, want string }{{"hold", "dA1 pA1"}, {"label", "dA1 pA1, dB1 pB1"}} {
		p := r.fleet.Run("feed", "llm-d", path, "--pairing", test.pairing)
		testkit.Eventually(t, "the file has "+test.want, func() bool {
			byPool := map[string]string{}
			for _, e := range entriesOf(t, path) {
				byPool[e.Labels["kvregistry_pool"]] = strings.TrimSpace(byPool[e.Labels["kvregistry_pool"]] + " " + e.Name)
			}
			return strings.Join(slices.Sorted(maps.Values(byPool)), ", ") == test.want
		})
		p.Await("dC1.*held back")
		p.Terminate()
	}
}

func TestTheLLMDFeedKeepsItsFileThroughARestartInAnOutage(t *testing.T) {
	r := newRig(t)
	path := filepath.Join(t.TempDir(), "endpoints.yaml")
	reg := r.publish("a", boot("192.0.2.10"))
	p := r.fleet.Run("feed", "llm-d", path)
	testkit.Eventually(t, "the file has the engine", func() bool { return len(entriesOf(t, path)) == 1 })
	r.registry.Stop()
	if code := p.Terminate(); code != 0 {
		t.Errorf("exit %d", code)
	}
	p = r.fleet.Run("feed", "llm-d", path, "--interval", "10ms")
	p.Await("the watch is broken")
	r.registry.Restart()
	p.Await("the watch is connected")
	if strings.Contains(p.Output(), "wrote") || len(entriesOf(t, path)) != 1 {
		t.Fatalf("the file changed to %v", entriesOf(t, path))
	}
	testkit.Check(t, r.fleet.Release(t.Context(), reg.Lease, engine.ReasonStopped))
	testkit.Eventually(t, "the file is empty", func() bool { return len(entriesOf(t, path)) == 0 })
}

func TestTheLLMDFeedResolvesANameFromTheHostsFile(t *testing.T) {
	r := newRig(t)
	path := filepath.Join(t.TempDir(), "endpoints.yaml")
	reg := boot("localhost")
	reg.Connector, reg.Labels = engine.SGLang, map[string]string{"llm-d-sidecar-port": "8000"}
	r.publish("a", reg)
	r.fleet.Run("feed", "llm-d", path, "--on-expiry", "remove")
	testkit.Eventually(t, "the file has the engine", func() bool { return len(entriesOf(t, path)) == 1 })
	if e := entriesOf(t, path)[0]; e.Address != "127.0.0.1" || e.Port != "8000" || e.Labels["llm-d.ai/engine-type"] != "sglang" {
		t.Errorf("the entry is %+v", e)
	}
}

func TestTwoFeedProcessesWriteASharedFileOncePerEngine(t *testing.T) {
	r := newRig(t)
	path := filepath.Join(t.TempDir(), "endpoints.yaml")
	var feeds []*enginetest.Process
	for _, zone := range []string{"a", "b"} {
		feeds = append(feeds, r.fleet.Run("feed", "llm-d", path, "--owner", zone, "--label", "zone="+zone, "--interval", "1ms"))
	}
	const engines = 10
	for i := range engines {
		reg := boot(fmt.Sprint("127.0.0.", 10+i))
		reg.Labels = map[string]string{"zone": []string{"a", "b"}[i%2]}
		r.publish(fmt.Sprint("e", i), reg)
		testkit.Eventually(t, "the file has the new engine", func() bool { return len(entriesOf(t, path)) == i+1 })
	}
	// One more write may have made the empty file.
	if writes := strings.Count(feeds[0].Output()+feeds[1].Output(), "wrote the discovery file"); writes < engines-2 || writes > engines+1 {
		t.Errorf("%d engines took %d writes", engines, writes)
	}
}
