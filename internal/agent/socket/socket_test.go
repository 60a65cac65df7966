package socket_test

import (
	"bufio"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/google/go-cmp/cmp"
	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/agent/socket"
	"github.com/kvregistry/kvregistry/internal/agent/socket/sockettest"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

func connect(t *testing.T, url string) *client.Client {
	c, err := client.New(client.Options{Servers: []string{url}, Namespace: "fleet"})
	testkit.Check(t, err)
	t.Cleanup(c.Close)
	return c
}

func listen(t *testing.T, registry string) *socket.Server {
	return listenAndDial(t, registry, time.Hour) // No test lasts until its peers' example addresses are dialled.
}

func listenAndDial(t *testing.T, registry string, interval time.Duration) *socket.Server {
	s, err := socket.Listen(connect(t, registry), slog.New(slog.DiscardHandler), interval)
	testkit.Check(t, err)
	t.Cleanup(s.Close)
	return s
}

// noRegistry is for a socket that is not asked for peers.
const noRegistry = "http://127.0.0.1:1"

func spec(role engine.Role, dp, tp int) engine.Spec {
	model := engine.Model{Name: "m", Layers: 4, KVHeads: 8}
	return engine.Spec{Role: role, Connector: engine.NIXL, Model: model, Parallel: engine.Parallel{DP: dp, TP: tp}}
}

func worker(dp, tp int) engine.Worker {
	return engine.Worker{Rank: engine.Rank{DP: dp, TP: tp}, Host: "192.0.2.10", Ports: map[string]int{"side_channel": 5600 + dp}}
}

func rank(key socket.Key, dp, tp int) socket.Report {
	return socket.Report{Engine: socket.Engine{Key: key, Spec: spec(engine.Prefill, 2, 2), Workers: []engine.Worker{worker(dp, tp)}}}
}

// awaitRanks waits until the engines have these ranks, written as "offset/switches: dp.tp ...".
func awaitRanks(t *testing.T, s *socket.Server, want ...string) {
	t.Helper()
	testkit.Eventually(t, fmt.Sprint("the ranks are ", want), func() bool {
		var got []string
		for _, e := range s.Reported().Engines {
			line := fmt.Sprintf("%d/%d:", e.PortOffset, e.Switches)
			for _, w := range e.Workers {
				line += fmt.Sprintf(" %d.%d", w.Rank.DP, w.Rank.TP)
			}
			got = append(got, line)
		}
		return slices.Equal(got, want)
	})
}

func TestTheSocketIsPrivateAlsoWhenTMPDIRIsTooLongForItsPath(t *testing.T) {
	long := filepath.Join(t.TempDir(), strings.Repeat("x", 108))
	testkit.Check(t, os.Mkdir(long, 0o777))
	t.Setenv("TMPDIR", long)
	s := listen(t, noRegistry)
	folder, err := os.Stat(filepath.Dir(s.Path()))
	testkit.Check(t, err)
	equal(t, "the folder's mode", folder.Mode().Perm(), 0o700)
	sockettest.Report(t, s.Path(), rank(socket.Key{}, 0, 0))
	<-s.Changed()
	s.Close()
	_, err = os.Stat(filepath.Dir(s.Path()))
	left, _ := os.ReadDir(long)
	equal(t, "whether the folder is gone, and what is left", []any{os.IsNotExist(err), len(left)}, []any{true, 0})
}

func TestRanksCountUntilTheirProcessEnds(t *testing.T) {
	t.Parallel()
	s := listen(t, noRegistry)
	update, _ := sockettest.Report(t, s.Path(), rank(socket.Key{}, 1, 0))
	_, end := sockettest.Report(t, s.Path(), rank(socket.Key{}, 0, 1))
	sockettest.Report(t, s.Path(), rank(socket.Key{PortOffset: 1}, 0, 0))
	awaitRanks(t, s, "0/0: 0.1 1.0", "1/0: 0.0")
	update(rank(socket.Key{}, 0, 0))
	awaitRanks(t, s, "0/0: 0.0 0.1", "1/0: 0.0")
	end()
	awaitRanks(t, s, "0/0: 0.0", "1/0: 0.0")
}

func TestOnlyTheLatestSwitchOfRoleCounts(t *testing.T) {
	t.Parallel()
	s, switched := listen(t, noRegistry), rank(socket.Key{Switches: 1}, 0, 1)
	switched.Spec.Role = engine.Decode
	sockettest.Report(t, s.Path(), rank(socket.Key{}, 0, 0))
	_, end := sockettest.Report(t, s.Path(), switched)
	awaitRanks(t, s, "0/1: 0.1")
	end()
	awaitRanks(t, s)
	equal(t, "warnings", s.Reported().Stock, nil)
}

func TestOneProcessTurnsTheWholeEngineToStockForGood(t *testing.T) {
	t.Parallel()
	for sent, want := range map[string]string{
		`{"stock": "a hook differs"}`:                    "a hook differs",
		`{"stock": "x` + strings.Repeat("é", 400) + `"}`: "x" + strings.Repeat("é", 255),
		`{"spec": {"role": "decode"}}`:                   "its ranks report different specs",
		`{"workers": 3}`:                                 "cannot read its report",
		`<report>`:                                       "cannot read its report",
	} {
		s := listen(t, noRegistry)
		sockettest.Report(t, s.Path(), rank(socket.Key{}, 0, 0))
		awaitRanks(t, s, "0/0: 0.0")
		stream := sockettest.Open(s.Path())
		_, err := io.WriteString(stream, sent)
		testkit.Check(t, err)
		stream.Close()
		awaitRanks(t, s)
		if got := s.Reported().Stock; len(got) != 1 || !strings.Contains(got[0], want) || len(got[0]) > engine.MaxReason {
			t.Errorf("after %.40s: got %q, want %q", sent, got, want)
		}
	}
}

func TestAProcessThatDiesInTheMiddleOfAReportOnlyLosesItsRanks(t *testing.T) {
	t.Parallel()
	s := listen(t, noRegistry)
	stream := sockettest.Open(s.Path())
	testkit.Check(t, json.MarshalWrite(stream, rank(socket.Key{}, 0, 0)))
	awaitRanks(t, s, "0/0: 0.0")
	_, err := io.WriteString(stream, `{"workers": [{"ra`)
	testkit.Check(t, err)
	stream.Close()
	awaitRanks(t, s)
	equal(t, "warnings", s.Reported().Stock, nil)
}

// ask sends a request to the socket, and decodes its answer or its refusal.
func ask[T any](t *testing.T, s *socket.Server, method, path, body string) (answer T) {
	resp := send(t, s, method, path, body)
	defer resp.Body.Close()
	testkit.Check(t, json.UnmarshalRead(resp.Body, &answer))
	return answer
}

func send(t *testing.T, s *socket.Server, method, path, body string) *http.Response {
	req, err := http.NewRequestWithContext(t.Context(), method, "http://agent"+path, strings.NewReader(body))
	testkit.Check(t, err)
	c := sockettest.Dial(s.Path())
	c.Timeout = testkit.WaitTimeout
	resp, err := c.Do(req)
	testkit.Check(t, err)
	return resp
}

func TestAPluginLearnsItsOwnBootOnceThatIsAnnounced(t *testing.T) {
	t.Parallel()
	s, told := listen(t, noRegistry), make(chan socket.Boot)
	first, second := socket.Boot{Name: "p-dp0", BootID: "a"}, socket.Boot{Key: socket.Key{PortOffset: 1}, Name: "p-dp1", BootID: "a"}
	go func() { told <- ask[socket.Boot](t, s, http.MethodGet, "/boot?port_offset=1&switches=0", "") }()
	s.Announce(first)
	equal(t, "the first boot", ask[socket.Boot](t, s, http.MethodGet, "/boot", ""), first)
	s.Announce(first, second)
	equal(t, "the second boot", <-told, second)
}

const root = "/v1/namespaces/default"

func publish(t *testing.T, c *client.Client, name string, spec engine.Spec) engine.Summary {
	r := engine.Registration{BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: 300, Spec: spec}
	for i := range spec.Parallel.DP * spec.Parallel.TP {
		r.Workers = append(r.Workers, worker(i/spec.Parallel.TP, i%spec.Parallel.TP))
	}
	registered, err := c.Publish(t.Context(), name, &r)
	testkit.Check(t, err)
	return registered.Engine
}

// watch opens a rank's watch. Its function reads up to the next event that has all the parts, and reports whether one came.
func watch(t *testing.T, s *socket.Server, role engine.Role, names string) (await func(parts ...string) bool) {
	resp := send(t, s, http.MethodPost, root+"/watch?role="+string(role), `{"near": "d", "others": 64, "engines": [`+names+`]}`)
	t.Cleanup(func() { resp.Body.Close() })
	lines := bufio.NewScanner(resp.Body)
	return func(parts ...string) bool {
		for lines.Scan() {
			if !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(lines.Text(), part) }) {
				return true
			}
		}
		return false
	}
}

func TestAllRanksShareOneWatchAndOneFetchOfAPeer(t *testing.T) {
	t.Parallel()
	url := registrytest.Start(t, registrytest.Options{}).URL
	proxy, direct := testkit.NewHTTPProxy(t, url), connect(t, url)
	s := listen(t, proxy.URL)
	publish(t, direct, "d", spec(engine.Decode, 1, 4))
	p := publish(t, direct, "p", spec(engine.Prefill, 2, 8))
	var watches []func(...string) bool
	for range 4 {
		watches = append(watches, watch(t, s, engine.Prefill, `"d"`))
		equal(t, "a snapshot with the peer", watches[len(watches)-1](p.BootID, `"settled":true`), true)
	}
	var ranks sync.WaitGroup
	for tp := range 4 {
		ranks.Go(func() {
			path := fmt.Sprintf("%s/handshake?producer=p&consumer=d&producer_dp=1&tp=%d&boot_id=%s", root, tp, p.BootID)
			q := client.HandshakeQuery{Producer: "p", Consumer: "d", PeerDP: client.At(1), TP: tp, Lean: true}
			want, _, err := direct.Handshake(t.Context(), q)
			if diff := cmp.Diff(want, new(ask[client.Handshake](t, s, http.MethodGet, path, ""))); err != nil || diff != "" {
				t.Errorf("rank %d (-registry +agent): %v\n%s", tp, err, diff)
			}
		})
	}
	ranks.Wait()
	testkit.Eventually(t, "the registry has one watch", func() bool {
		status, err := direct.Status(t.Context())
		return err == nil && status.Watchers == 1
	})
	equal(t, "fetches", proxy.Count("/workers")+proxy.Count("/handshake"), 1)

	next := publish(t, direct, "p", spec(engine.Prefill, 1, 1))
	for _, await := range watches {
		equal(t, "the end and the successor", await(p.BootID, `"state":"down"`) && await(next.BootID, `"state":"ready"`), true)
	}
	refusal := ask[engine.Error](t, s, http.MethodGet, root+"/engines/p/workers?boot_id="+p.BootID, "")
	equal(t, "the old boot", refusal.Code, engine.CodeSuperseded)
}

func TestTheWatchGrowsWithWhatAnyRankAsksFor(t *testing.T) {
	t.Parallel()
	url := registrytest.Start(t, registrytest.Options{}).URL
	s, direct := listen(t, url), connect(t, url)
	publish(t, direct, "d", spec(engine.Both, 1, 1))
	named, other := publish(t, direct, "named", spec(engine.Decode, 1, 1)), publish(t, direct, "other", spec(engine.Decode, 1, 1))
	consumer := watch(t, s, engine.Prefill, `"d"`)
	added := ask[engine.Names](t, s, http.MethodPost, root+"/subscriptions/any", `{"engines": ["named", "nobody"]}`)
	equal(t, "the added engines", added.Engines, []string{"named"})
	equal(t, "the named engine", consumer(named.BootID), true)
	equal(t, "the other role", watch(t, s, engine.Decode, `"d"`)(other.BootID, `"engines"`), true)
}

func TestARanksWatchEndsWhileTheRegistryIsAwayAndThenTellsWhatEnded(t *testing.T) {
	t.Parallel()
	url := registrytest.Start(t, registrytest.Options{}).URL
	proxy, direct := testkit.NewHTTPProxy(t, url), connect(t, url)
	s := listen(t, proxy.URL)
	p := publish(t, direct, "p", spec(engine.Prefill, 1, 1))
	await := watch(t, s, engine.Prefill, `"d"`)
	equal(t, "the peer", await(p.BootID), true)
	proxy.Cut()
	equal(t, "whether the stream goes on", await("never sent"), false)
	equal(t, "a new watch", ask[engine.Error](t, s, http.MethodPost, root+"/watch", `{"engines": []}`).Code, engine.CodeUnavailable)
	testkit.Check(t, direct.Evict(t.Context(), "p", ""))
	proxy.Heal()
	testkit.Eventually(t, "a snapshot has the end", func() bool {
		return watch(t, s, engine.Prefill, `"d", "p"`)(p.BootID, engine.ReasonEvicted)
	})
}

func TestTheAgentFollowsItsOwnEngineOnTheSameWatch(t *testing.T) {
	t.Parallel()
	url := registrytest.Start(t, registrytest.Options{}).URL
	s, direct := listen(t, url), connect(t, url)
	await := func(state engine.State) {
		for e, current := s.Followed(); !current || (e == nil) != (state == "") || e != nil && e.State != state; e, current = s.Followed() {
			select {
			case <-s.Changed():
			case <-time.After(testkit.WaitTimeout):
				t.Fatalf("the engine is %v, want %q", e, state)
			}
		}
	}
	s.Follow("own")
	await("")
	own := publish(t, direct, "own", spec(engine.Decode, 1, 1))
	await(engine.Ready)
	equal(t, "a rank's snapshot", watch(t, s, engine.Prefill, "")(own.BootID), true)
	testkit.Check(t, direct.Evict(t.Context(), "own", ""))
	await(engine.Down)
}

func TestFailedHandshakesAreBoundedAndGoWithTheirProcess(t *testing.T) {
	t.Parallel()
	s, failed := listen(t, noRegistry), socket.Report{Asker: "d", Unreachable: []engine.Unreachable{{Name: "a/b", BootID: "none"}}}
	for i := range 2 * engine.MaxUnreachable {
		entry := engine.Unreachable{Name: fmt.Sprint("p", 10+i), BootID: uuid.NewString(), Detail: strings.Repeat("é", 500)}
		failed.Unreachable = append(failed.Unreachable, entry, entry)
	}
	sockettest.Report(t, s.Path(), rank(socket.Key{}, 0, 0))
	_, end := sockettest.Report(t, s.Path(), failed)
	testkit.Eventually(t, "they are reported", func() bool { return len(s.Unreachable("d")) > 0 })
	found := s.Unreachable("d")
	equal(t, "the entries", []any{len(found), found[1].Name, len(found[1].Detail), len(s.Unreachable("other"))}, []any{16, "p11", 256, 0})
	awaitRanks(t, s, "0/0: 0.0")
	end()
	testkit.Eventually(t, "they are gone", func() bool { return len(s.Unreachable("d")) == 0 })
}
