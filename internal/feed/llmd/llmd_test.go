package llmd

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
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

func openLLMD(t *testing.T, name, content string) (*router, string) {
	path := testkit.WriteFile(t, t.TempDir(), name, content)
	return llmdFeed(t, path, "us"), path
}

// llmdFeed resolves no name, so that no test asks a real DNS server.
func llmdFeed(t *testing.T, path, owner string) *router {
	opened, err := New(Options{Path: path, Namespace: "team", Owner: owner, Log: slog.New(slog.DiscardHandler)})
	testkit.Check(t, err)
	t.Cleanup(opened.Close)
	f := opened.(*router)
	f.hosts.lookup = func(context.Context, string, string) ([]netip.Addr, error) {
		return nil, &net.DNSError{IsNotFound: true}
	}
	f.hosts.every = time.Millisecond
	return f
}

// sync is one step of a feed that wants these workers.
func (r *router) sync(t *testing.T, workers ...feed.Worker) []error {
	_, err := r.List(t.Context())
	testkit.Check(t, err)
	return r.Apply(t.Context(), feed.Changes{Add: workers})
}

// recall returns the feed's own workers, as a restarted feed finds them.
func (r *router) recall(t *testing.T) (workers []feed.Worker) {
	listing, err := r.List(t.Context())
	if err != nil {
		t.Error(err)
	}
	for _, w := range listing.Workers {
		if w.Owner.Name == r.Owner {
			workers = append(workers, w.Worker)
		}
	}
	return workers
}

func worker(name, url string) feed.Worker {
	return feed.Worker{URL: url, Role: engine.Both, Boots: feed.Boots{{Name: name, ID: "b", Generation: 1}}}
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
		f, path := openLLMD(t, name,
			`{"endpoints": [{"name": "static", "namespace": "team", "address": "192.0.2.99", "port": "80", "weight": 2}]}`)
		good := worker("1e3", "https://192.0.2.10/v1")
		good.Labels = map[string]string{"note": "a: b\n- c", labelRole: "wrong"}
		var problems []error
		testkit.Eventually(t, "four engines are left out", func() bool {
			problems = f.sync(t, good, worker("v6", "http://[2001:db8::1]:80"), worker("dns", "http://node-1:80"),
				worker("static", "http://192.0.2.11:80"), worker("same", "http://192.0.2.99"))
			return len(problems) == 4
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
		const unresolved = "engine dns at http://node-1:80 is left out: llm-d takes only IPv4 addresses, and node-1 has none"
		if text := errors.Join(problems...); !strings.Contains(text.Error(), unresolved) {
			t.Errorf("%s: the problems are %v", name, text)
		}
	}
}

func TestTheDiscoveryFileIsReplacedWholeAndOnlyOnAChange(t *testing.T) {
	f, path := openLLMD(t, "endpoints.yaml", "")
	f.sync(t, worker("a", "http://192.0.2.10:80"))
	if recalled := f.recall(t); rewrites(path, func() { f.sync(t, recalled...) }) {
		t.Errorf("the file was written again for %+v", recalled)
	}
	if !rewrites(path, func() { f.sync(t) }) {
		t.Error("the file was changed in place")
	}
	if files, _ := os.ReadDir(filepath.Dir(path)); len(files) != 3 || len(loadAsLLMD(t, path)) != 0 {
		t.Errorf("the directory has %v, and the file %v", files, loadAsLLMD(t, path))
	}
}

func TestAFullDiscoveryFileStaysWithinItsLimitAndKeepsWhatServes(t *testing.T) {
	for _, name := range []string{"endpoints.yaml", "endpoints.json"} {
		f, path := openLLMD(t, name, "")
		workers := make([]feed.Worker, 400)
		for i := range workers {
			workers[i] = worker(fmt.Sprint("e", i), fmt.Sprint("http://192.0.2.10:", 1000+i))
			workers[i].Labels = map[string]string{"long": strings.Repeat("x", 3000)}
		}
		f.sync(t, workers[399:]...)
		problems := f.sync(t, workers...)
		info, _ := os.Stat(path)
		if info.Size() > maxFileBytes || info.Size() < maxFileBytes-4000 || len(problems) == 0 {
			t.Errorf("%s has %d bytes, and the problems are %v", name, info.Size(), problems)
		}
		if _, kept := loadAsLLMD(t, path)["team/e399"]; !kept {
			t.Errorf("%s: newcomers have pushed out the engine that served", name)
		}
		if rewrites(path, func() { f.sync(t, workers...) }) {
			t.Errorf("%s was written again", name)
		}
	}
}

// rewrites reports whether do writes the file, once or any odd number of times.
func rewrites(path string, do func()) bool {
	before, _ := os.Stat(path)
	do()
	after, _ := os.Stat(path)
	return !os.SameFile(before, after)
}

func TestAnEntryHasThePoolTheEngineTypeAndTheSidecarsPort(t *testing.T) {
	f, path := openLLMD(t, "endpoints.yaml", "")
	d, own, bad := worker("d", "http://192.0.2.10:8200"), worker("own", "http://192.0.2.11"), worker("bad", "http://192.0.2.12")
	d.Role, d.Connector, d.Pool, d.Labels = engine.Decode, engine.SGLang, "0123456789e1", map[string]string{"llm-d-sidecar-port": "8000"}
	own.Connector, own.Labels = engine.SGLang, map[string]string{"llm-d.ai/engine-type": "fork"}
	bad.Labels = map[string]string{"llm-d-sidecar-port": "65536"}
	problems := f.sync(t, d, own, bad)
	got := loadAsLLMD(t, path)
	want := loadedEntry{Name: "d", Namespace: "team", Address: "192.0.2.10", Port: "8000", Labels: map[string]string{
		"llm-d.ai/role": "decode", "llm-d.ai/engine-type": "sglang", "llm-d-sidecar-port": "8000", "kvregistry_pool": "0123456789e1",
		"kvregistry_owner": "us", "kvregistry_boots": "d/b/1", "kvregistry_endpoint": "http://192.0.2.10:8200",
	}}
	if diff := cmp.Diff(want, got["team/d"]); diff != "" || len(got) != 2 || got["team/own"].Labels["llm-d.ai/engine-type"] != "fork" {
		t.Errorf("the file has %v:\n%s", got, diff)
	}
	const badPort = `engine bad at http://192.0.2.12 is left out: its label llm-d-sidecar-port is "65536"`
	if text := fmt.Sprint(problems); !strings.Contains(text, badPort) {
		t.Errorf("the problems are %s", text)
	}
	recalled := f.recall(t)
	if recalled[0].Pool != d.Pool || recalled[0].URL != d.URL || rewrites(path, func() { f.sync(t, recalled...) }) {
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
	workers := []feed.Worker{
		worker("leader", "http://prefill-0.prefill.default:30000"), worker("silent", "http://silent"), worker("ip", "http://192.0.2.1"),
	}
	answerAndExpect := func(given, want string) {
		t.Helper()
		answer.Store(given)
		f.sync(t, workers...)
		before := asked.Load()
		testkit.Eventually(t, "the name is resolved again", func() bool { return asked.Load() > before+2 })
		f.sync(t, workers...)
		if got := loadAsLLMD(t, path); got["team/leader"].Address != want || got["team/ip"].Address != "192.0.2.1" {
			t.Fatalf("after the answer %q the file has %v", given, got)
		}
	}
	answerAndExpect("192.0.2.10", "192.0.2.10")
	answerAndExpect("192.0.2.11", "192.0.2.11")
	answerAndExpect("a failure", "192.0.2.11")

	workers[0].Boots = feed.Boots{{Name: "leader", ID: "b", Generation: 7}}
	answerAndExpect("a failure after etcd has lost its data", "192.0.2.11")

	f.Close()
	f = llmdFeed(t, path, "us")
	f.hosts.lookup = standInDNS
	answerAndExpect("a failure after the feed's restart", "192.0.2.11")

	workers[0].Boots = feed.Boots{{Name: "leader", ID: "next", Generation: 2}}
	answerAndExpect("a failure for a new boot", "")
	answerAndExpect("0.0.0.0", "")
	answerAndExpect("192.0.2.12", "192.0.2.12")
}

func TestFeedsThatShareAFileRewriteItOnlyOnAChange(t *testing.T) {
	us, path := openLLMD(t, "endpoints.yaml", "")
	them := llmdFeed(t, path, "them")
	ours := func() {
		us.sync(t, worker("z", "http://192.0.2.10"), worker("b", "http://192.0.2.11"))
	}
	theirs := func() {
		them.sync(t, worker("a", "http://192.0.2.12"), worker("b", "http://192.0.2.11"))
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
				f.sync(t, worker(owner, url))
				time.Sleep(6 * time.Millisecond) // Lets the others write, and then looks whether they undid this.
				if got := f.recall(t); len(got) != 1 || got[0].URL != url {
					t.Errorf("%s wrote %s, and the file has %v", owner, url, got)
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
	problems := f.sync(t, worker("a", "http://192.0.2.10"))
	if len(loadAsLLMD(t, path)) != 1 || !strings.Contains(fmt.Sprint(problems), "another process keeps it") {
		t.Errorf("the problems are %v", problems)
	}
}

func TestEachDPRankWithAPortOfItsOwnGetsItsSidecarsPort(t *testing.T) {
	f, path := openLLMD(t, "endpoints.yaml", "")
	// The server's ranks are 4 to 7.
	syncRanks := func(ranks ...int) (ports []string) {
		var (
			engines []*engine.Summary
			workers []feed.Worker
		)
		for _, rank := range ranks {
			e := &engine.Summary{Name: fmt.Sprint("d-dp", rank), BootID: "b"}
			e.Role, e.Endpoint = engine.Decode, fmt.Sprint("http://192.0.2.10:", 8196+rank)
			e.Labels = map[string]string{labelSidecar: "8000"}
			engines, workers = append(engines, e), append(workers, feed.NewWorker(e))
		}
		f.recall(t)
		if refused, problems := f.Check(t.Context(), engines), f.sync(t, workers...); len(refused)+len(problems) > 0 {
			t.Fatal(refused, problems)
		}
		for _, e := range engines {
			ports = append(ports, loadAsLLMD(t, path)["team/"+e.Name].Port)
		}
		return ports
	}
	syncRanks(6)
	if got := strings.Join(syncRanks(4, 5, 6, 7), " "); got != "8000 8001 8002 8003" {
		t.Errorf("the ports are %s", got)
	}
	syncRanks(5, 7)
	f = llmdFeed(t, path, "us")
	if got := strings.Join(syncRanks(5, 7), " "); got != "8001 8003" {
		t.Errorf("without the first rank, the ports are %s", got)
	}
}
