package routers

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"go.yaml.in/yaml/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

func openLLMD(t *testing.T, name, content string) (*llmd, string) {
	path := testkit.WriteFile(t, t.TempDir(), name, content)
	return llmdFeed(t, path, "us"), path
}

// llmdFeed resolves no name, so that no test asks a real DNS server.
func llmdFeed(t *testing.T, path, owner string) *llmd {
	router, err := NewLLMD(LLMDOptions{Path: path, Namespace: "team", Owner: owner, Log: slog.New(slog.DiscardHandler)})
	testkit.Check(t, err)
	t.Cleanup(router.Close)
	f := router.(*llmd)
	f.hosts.lookup = func(context.Context, string, string) ([]netip.Addr, error) {
		return nil, &net.DNSError{IsNotFound: true}
	}
	f.hosts.every = time.Millisecond
	return f
}

// syncFully goes on until the first answers for host names are in.
func syncFully(t *testing.T, f *llmd, targets ...Target) (progress Progress) {
	testkit.Eventually(t, "the feed is not busy", func() bool {
		progress = f.Sync(t.Context(), targets)
		return !progress.Busy
	})
	return progress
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
		progress := syncFully(t, f,
			good, target("v6", "http://[2001:db8::1]:80"), target("dns", "http://node-1:80"), target("static", "http://192.0.2.11:80"), target("same", "http://192.0.2.99"),
		)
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
		if text := errors.Join(progress.Problems...); len(progress.Problems) != 4 || !strings.Contains(text.Error(), "engine dns at http://node-1:80 is left out: llm-d takes only IPv4 addresses, and node-1 has none") {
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

func TestAFullDiscoveryFileStaysWithinItsLimitAndKeepsWhatServes(t *testing.T) {
	for _, name := range []string{"endpoints.yaml", "endpoints.json"} {
		f, path := openLLMD(t, name, "")
		targets := make([]Target, 400)
		for i := range targets {
			targets[i] = target(fmt.Sprint("e", i), fmt.Sprint("http://192.0.2.10:", 1000+i))
			targets[i].Labels = map[string]string{"long": strings.Repeat("x", 3000)}
		}
		f.Sync(t.Context(), targets[399:])
		progress := f.Sync(t.Context(), targets)
		info, _ := os.Stat(path)
		if info.Size() > llmdMaxBytes || info.Size() < llmdMaxBytes-4000 || len(progress.Problems) != 1 {
			t.Errorf("%s has %d bytes, and the problems are %v", name, info.Size(), progress.Problems)
		}
		if _, kept := loadAsLLMD(t, path)["team/e399"]; !kept {
			t.Errorf("%s: newcomers have pushed out the engine that served", name)
		}
		if rewrites(path, func() { f.Sync(t.Context(), targets) }) {
			t.Errorf("%s was written again", name)
		}
	}
}

// rewrites keeps the file open meanwhile, so that a new one cannot get its inode.
func rewrites(path string, do func()) bool {
	file, _ := os.Open(path)
	defer file.Close()
	before, _ := file.Stat()
	do()
	after, _ := os.Stat(path)
	return !os.SameFile(before, after)
}

func TestAnEntryHasThePoolTheEngineTypeAndTheSidecarsPort(t *testing.T) {
	f, path := openLLMD(t, "endpoints.yaml", "")
	d, own, bad := target("d", "http://192.0.2.10:8200"), target("own", "http://192.0.2.11"), target("bad", "http://192.0.2.12")
	d.Role, d.Connector, d.Pool, d.Labels = engine.Decode, engine.SGLang, "0123456789e1", map[string]string{"llm-d-sidecar-port": "8000"}
	own.Connector, own.Labels = engine.SGLang, map[string]string{"llm-d.ai/engine-type": "fork"}
	bad.Labels = map[string]string{"llm-d-sidecar-port": "65536"}
	progress := f.Sync(t.Context(), []Target{d, own, bad})
	got := loadAsLLMD(t, path)
	want := loadedEntry{Name: "d", Namespace: "team", Address: "192.0.2.10", Port: "8000", Labels: map[string]string{
		"llm-d.ai/role": "decode", "llm-d.ai/engine-type": "sglang", "llm-d-sidecar-port": "8000", "kvregistry_pool": "0123456789e1",
		"kvregistry_owner": "us", "kvregistry_boots": "d/b/1", "kvregistry_endpoint": "http://192.0.2.10:8200",
	}}
	if diff := cmp.Diff(want, got["team/d"]); diff != "" || len(got) != 2 || got["team/own"].Labels["llm-d.ai/engine-type"] != "fork" {
		t.Errorf("the file has %v:\n%s", got, diff)
	}
	if text := fmt.Sprint(progress.Problems); !strings.Contains(text, `engine bad at http://192.0.2.12 is left out: its label llm-d-sidecar-port is "65536"`) {
		t.Errorf("the problems are %s", text)
	}
	recalled, err := f.Recall(t.Context())
	testkit.Check(t, err)
	if recalled[0].Pool != d.Pool || recalled[0].URL != d.URL || rewrites(path, func() { f.Sync(t.Context(), recalled) }) {
		t.Errorf("recalled %+v", recalled)
	}
}

func TestHostNamesAreResolvedAndFollowed(t *testing.T) {
	f, path := openLLMD(t, "endpoints.yaml", "")
	var answer atomic.Value
	var asked atomic.Int64
	standInDNS := func(ctx context.Context, _, host string) ([]netip.Addr, error) {
		if host == "silent" {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		asked.Add(1)
		ip, err := netip.ParseAddr(answer.Load().(string))
		return []netip.Addr{ip}, err
	}
	f.hosts.lookup = standInDNS
	targets := []Target{target("leader", "http://prefill-0.prefill.default:30000"), target("silent", "http://silent"), target("ip", "http://192.0.2.1")}
	answerAndExpect := func(given, want string) {
		t.Helper()
		answer.Store(given)
		f.Sync(t.Context(), targets)
		before := asked.Load()
		testkit.Eventually(t, "the name is resolved again", func() bool { return asked.Load() > before+2 })
		f.Sync(t.Context(), targets)
		if got := loadAsLLMD(t, path); got["team/leader"].Address != want || got["team/ip"].Address != "192.0.2.1" {
			t.Fatalf("after the answer %q the file has %v", given, got)
		}
	}
	answerAndExpect("192.0.2.10", "192.0.2.10")
	answerAndExpect("192.0.2.11", "192.0.2.11")
	answerAndExpect("a failure", "192.0.2.11")

	targets[0].Boots = Boots{{"leader", "b", 7}}
	answerAndExpect("a failure after etcd has lost its data", "192.0.2.11")

	f.Close()
	f = llmdFeed(t, path, "us")
	f.hosts.lookup = standInDNS
	answerAndExpect("a failure after the feed's restart", "192.0.2.11")

	targets[0].Boots = Boots{{"leader", "next", 2}}
	answerAndExpect("a failure for a new boot", "")
	answerAndExpect("0.0.0.0", "")
	answerAndExpect("192.0.2.12", "192.0.2.12")
}

func TestFeedsThatShareAFileRewriteItOnlyOnAChange(t *testing.T) {
	us, path := openLLMD(t, "endpoints.yaml", "")
	them := llmdFeed(t, path, "them")
	ours := func() {
		us.Sync(t.Context(), []Target{target("z", "http://192.0.2.10"), target("b", "http://192.0.2.11")})
	}
	theirs := func() {
		them.Sync(t.Context(), []Target{target("a", "http://192.0.2.12"), target("b", "http://192.0.2.11")})
	}
	ours()
	theirs()
	if rewrites(path, ours) || rewrites(path, theirs) || len(loadAsLLMD(t, path)) != 3 {
		t.Errorf("the file was written again, and has %v", loadAsLLMD(t, path))
	}
}

func TestFeedsThatShareAFileLoseNoUpdate(t *testing.T) {
	_, path := openLLMD(t, "endpoints.yaml", "")
	var feeds sync.WaitGroup
	for i, owner := range []string{"a", "b", "c"} {
		f := llmdFeed(t, path, owner)
		feeds.Go(func() {
			for port := range 30 {
				url := fmt.Sprintf("http://192.0.2.%d:%d", 10+i, 1000+port)
				f.Sync(t.Context(), []Target{target(owner, url)})
				time.Sleep(6 * time.Millisecond) // Lets the others write, and then looks whether they undid this.
				if got, err := f.Recall(t.Context()); err != nil || len(got) != 1 || got[0].URL != url {
					t.Errorf("%s wrote %s, and the file has %v, %v", owner, url, got, err)
				}
			}
		})
	}
	feeds.Wait()
}

func TestAFrozenFeedsLockDoesNotStopAnother(t *testing.T) {
	t.Parallel()
	f, path := openLLMD(t, "endpoints.yaml", "")
	unlock, err := f.file.lock(t.Context())
	testkit.Check(t, err)
	defer unlock()
	progress := f.Sync(t.Context(), []Target{target("a", "http://192.0.2.10")})
	if len(loadAsLLMD(t, path)) != 1 || !strings.Contains(fmt.Sprint(progress.Problems), "another process keeps it") {
		t.Errorf("the problems are %v", progress.Problems)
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

func TestTheLLMDFeedResolvesANameFromTheHostsFile(t *testing.T) {
	r := newRig(t)
	path := filepath.Join(t.TempDir(), "endpoints.yaml")
	reg := boot("localhost")
	reg.Connector, reg.Labels = engine.SGLang, map[string]string{llmdSidecarLabel: "8000"}
	r.publish("a", reg)
	r.fleet.Run("feed", "llm-d", path, "--on-expiry", "remove")
	testkit.Eventually(t, "the file has the engine", func() bool { return len(entriesOf(t, path)) == 1 })
	if e := loadAsLLMD(t, path)["default/a"]; e.Address != "127.0.0.1" || e.Port != "8000" || e.Labels[llmdEngineLabel] != "sglang" {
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
