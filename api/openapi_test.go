package api_test

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
	"github.com/kvregistry/kvregistry/internal/token"
	"github.com/kvregistry/kvregistry/registry"
)

// Whatever real servers say is documented, and whatever is documented gets said.
func TestOpenAPIMatchesRealExchanges(t *testing.T) {
	t.Parallel()
	c := loadContract(t)
	var stories sync.WaitGroup
	for name, story := range map[string]func(*witness){
		"a fleet's life": (*witness).life, "an agent": (*witness).agent, "pairing": (*witness).pairing, "access": (*witness).access,
		"limits": (*witness).limits, "an outage of etcd": (*witness).outage, "a history": (*witness).history,
		"a feed": (*witness).feed,
	} {
		stories.Go(func() { t.Run(name, func(t *testing.T) { story(&witness{t: t, contract: c}) }) })
	}
	stories.Wait()
	if unshown := c.unshown(); len(unshown) > 0 && !t.Failed() {
		t.Errorf("documented, but never seen:\n%s", strings.Join(unshown, "\n"))
	}
}

// witness calls a server by the document's operations, and checks each exchange.
type witness struct {
	t *testing.T
	*contract
	url    string
	header http.Header
}

type jsonObject = map[string]any

// send takes the engine's name or the lease, and the query, as "name?query".
func (w *witness) send(operation, target string, body []byte) *http.Response {
	op := w.operations[operation]
	name, query, _ := strings.Cut(target, "?")
	path := regexp.MustCompile(`{\w+}`).ReplaceAllLiteralString(strings.Replace(op.template, "{namespace}", "default", 1), name)
	req, err := http.NewRequestWithContext(w.t.Context(), op.method, w.url+path+"?"+query, bytes.NewReader(body))
	if err != nil {
		w.t.Fatal(err)
	}
	maps.Copy(req.Header, w.header)
	res, err := (&http.Client{Timeout: testkit.WaitTimeout}).Do(req)
	if err != nil {
		w.t.Fatal(err)
	}
	return res
}

func (w *witness) try(operation, target string, request jsonObject) (*http.Response, []byte) {
	w.t.Helper()
	var sent []byte
	if request != nil {
		sent, _ = json.Marshal(request)
	}
	res := w.send(operation, target, sent)
	defer res.Body.Close()
	body, err := io.ReadAll(res.Body)
	err = errors.Join(err, w.checkReply(operation, res.StatusCode, res.Header, body))
	if err == nil && request != nil && res.StatusCode == http.StatusOK {
		err = w.checkRequest(operation, sent)
	}
	if err != nil {
		w.t.Errorf("%s %s: %v\n%.500s", operation, target, err, body)
	}
	return res, body
}

func (w *witness) want(status int, operation, target string, request jsonObject) http.Header {
	w.t.Helper()
	res, body := w.try(operation, target, request)
	if res.StatusCode != status {
		w.t.Errorf("%s %s: got %d, want %d\n%.500s", operation, target, res.StatusCode, status, body)
	}
	return res.Header
}

// boot returns a registration with tp ranks, of which the first few are present.
func (w *witness) boot(role string, tp, present int, fields jsonObject) jsonObject {
	id, workers := uuid.NewString(), []jsonObject{}
	for i := range present {
		workers = append(workers, jsonObject{
			"rank": jsonObject{"tp": i}, "host": "192.0.2.10", "ports": jsonObject{"side_channel": 5600 + i}, "engine_id": id,
			"kv_base_addrs": []any{"0x7F00", "4096", uint64(1<<64 - 1)}, "block_lens": []int{1, 1, 1}, "payload": []byte("nixl"), "memory_epoch": 1,
		})
	}
	return w.with(jsonObject{
		"boot_id": id, "lease": uuid.NewString(), "ttl_seconds": 300, "role": role, "parallel": jsonObject{"tp": tp}, "workers": workers,
		"model": jsonObject{
			"name": "m", "revision": "r", "layers": 4, "kv_heads": 1, "mla": true, "hybrid": false, "weights": "bf16:9f", "context_length": 4096,
		},
		"endpoint": "http://" + id[:8] + ".example:8100", "bootstrap": jsonObject{"host": "192.0.2.10", "port": 8998},
	}, fields)
}

func (*witness) with(base, fields jsonObject) jsonObject {
	changed := maps.Clone(base)
	maps.Copy(changed, fields)
	return changed
}

func (w *witness) life() {
	w.url = registrytest.Start(w.t, registrytest.Options{}).URL
	for _, operation := range []string{"health", "readiness", "metrics"} {
		w.want(200, operation, "", nil)
	}
	onDisk, _ := os.ReadFile("openapi.json")
	if _, served := w.try("openapi", "", nil); !bytes.Equal(served, onDisk) {
		w.t.Error("the server's document is not openapi.json")
	}
	example := w.object(w.operations["register"].at + "/requestBody/content/application~1json/example")
	w.want(200, "register", "example", example)
	stream := w.send("watch", "", nil)
	defer stream.Body.Close()
	if err := w.checkReply("watch", stream.StatusCode, stream.Header, nil); err != nil {
		w.t.Error(err)
	}
	w.want(200, "register", "lapses", w.boot("decode", 1, 0, jsonObject{"ttl_seconds": 2, "workerless": true, "ready": false}))

	first := w.boot("prefill", 2, 1, jsonObject{
		"parallel": jsonObject{"tp": 2, "pp_layers": []int{4}, "dp_offset": 1}, "seq": 1, "generation": 1, "features": []string{"unequal_dcp"},
		"kv_events": []jsonObject{
			{"dp": 1, "endpoint": "tcp://192.0.2.10:5557", "replay_endpoint": "tcp://192.0.2.10:5657", "topic": "kv", "block_size": 16},
		},
		"kv": jsonObject{
			"dtype": "bf16", "block_size": 16, "layout": "HND", "hash": "9f", "fabric": "ib0", "dtype_setting": "auto", "transfer_backend": "nixl",
			"engine_version": "0.35.0", "model_path": "/models/m", "model_dtype": "bf16", "attention_backend": "FLASH_ATTN", "draft": "none",
			"draft_model": "/models/d", "hybrid_manager": true, "sliding_window_dtype": "none", "transfer_mode": "request",
		},
		"labels": jsonObject{"zone": "a"}, "extra": jsonObject{"a": 1},
	})
	w.want(200, "register", "p", first)
	w.want(409, "lookup", "p", nil)
	w.want(409, "register", "p", w.with(first, jsonObject{"lease": uuid.NewString()}))
	w.want(409, "register", "p", w.with(first, jsonObject{"role": "both"}))
	w.want(200, "renew", first["lease"].(string), nil)
	w.want(404, "renew", uuid.NewString(), nil)

	second := w.boot("both", 1, 1, jsonObject{"workers": first["workers"], "labels": jsonObject{"zone": "b"}})
	w.want(200, "register", "p", second)
	old := jsonObject{"boot_id": first["boot_id"]}
	for _, operation := range []string{"drain", "undrain"} {
		w.want(409, operation, "p", old)
		w.want(404, operation, "nobody", nil)
		w.want(200, operation, "p", jsonObject{"boot_id": second["boot_id"], "reason": "repair", "sticky": true})
	}
	for _, operation := range []string{"get", "ranks", "history", "lookup"} {
		w.want(200, operation, "p", nil)
		w.want(404, operation, "nobody", nil)
	}
	for _, operation := range []string{"list", "targets"} {
		w.want(200, operation, "?state=all", nil)
		w.want(200, operation, "?model=none", nil)
		w.want(404, operation, "?pairs_with=nobody", nil)
	}
	w.want(200, "namespaces", "", nil)
	w.want(200, "status", "", nil)
	w.want(409, "lookup", "p?version=other", nil)
	w.wantNotModified("lookup", "p")
	w.want(200, "lookups", "?lean=true", jsonObject{"lookups": []jsonObject{{"name": "p", "dp": 0}, {"name": "nobody"}}})
	w.want(400, "lookups", "", jsonObject{})
	w.want(200, "lookups", "", jsonObject{"lookups": []jsonObject{}})
	id := uuid.NewString()
	subscription, _ := json.Marshal(engine.Subscription{ID: id, Engines: []string{"d"}, MaxPeers: 1, Self: "d"})
	subscribed := w.send("follow", "?lean=true", subscription)
	defer subscribed.Body.Close()
	testkit.Check(w.t, cmp.Or(w.checkRequest("follow", subscription), w.checkReply("follow", subscribed.StatusCode, subscribed.Header, nil)))
	w.want(200, "subscribe", id, jsonObject{"engines": []string{"p", "nobody"}})
	w.want(404, "subscribe", uuid.NewString(), jsonObject{"engines": []string{"p"}})
	w.header = http.Header{engine.HeaderWatch: {id}}
	w.want(200, "lookup", "p?lean=true", nil)
	w.header = nil
	w.want(409, "evict", fmt.Sprint("p?boot_id=", first["boot_id"]), nil)
	w.want(404, "evict", "nobody", nil)
	w.want(204, "evict", "p", nil)
	w.want(410, "register", "p", second)
	w.want(410, "lookup", "p", nil)
	w.want(200, "ranks", "p", nil)
	for _, reason := range []string{"stopped", "crashed"} {
		b := w.boot("decode", 1, 1, nil)
		w.want(200, "register", "d", b)
		w.want(204, "release", fmt.Sprint(b["lease"], "?reason=", reason), nil)
		w.want(200, "history", "d", nil)
	}

	var name string
	// The crash is the last change above. On a slow machine, the other two come before it.
	crashed, expired, bookmarked := false, false, false
	for lines := bufio.NewScanner(stream.Body); !crashed || !expired || !bookmarked; {
		if !lines.Scan() {
			w.t.Fatalf("the watch ended before a crash, an expiry and a bookmark: %v", lines.Err())
		}
		switch field, value, _ := strings.Cut(lines.Text(), ": "); field {
		case "event":
			name = value
		case "data":
			if err := w.checkEvent(name, []byte(value)); err != nil {
				w.t.Errorf("%s %s: %v", name, value, err)
			}
			crashed = crashed || strings.Contains(value, `"crashed"`)
			expired, bookmarked = expired || strings.Contains(value, `"expired"`), bookmarked || name == engine.EventBookmark
		}
	}
	w.want(410, "lookup", "lapses", nil)
	w.want(204, "evict", "lapses?reason=gone", nil)
	w.want(200, "history", "lapses", nil)
	for _, operation := range []string{"drain", "undrain"} {
		w.want(410, operation, "lapses", jsonObject{"replaces": "none"})
	}
	w.want(200, "drain", "lapses", jsonObject{"replaces": "none", "sticky": true})
	w.want(200, "events", "", nil)
	w.want(200, "findings", "", nil)
	w.want(200, "namespaces", "?findings=true", nil)
}

func (w *witness) agent() {
	w.url = registrytest.Start(w.t, registrytest.Options{}).URL
	starting := jsonObject{
		"boot_id": uuid.NewString(), "lease": uuid.NewString(), "provisional": true, "ready": false, "unready_reason": "starting",
		"warnings": []string{"slow"},
	}
	w.want(200, "register", "p", starting)
	w.want(409, "plan", "?producer=p&consumer=p", nil)
	w.want(204, "release", fmt.Sprint(starting["lease"], "?scope=boot&exit_code=143&signal=SIGTERM"), nil)
	w.want(200, "history", "p", nil)
	w.want(200, "export", "", nil)
	w.want(200, "events", "", nil)

	watched := w.boot("prefill", 1, 1, jsonObject{"watches_work": true})
	w.want(200, "register", "p", watched)
	w.want(200, "resolve", fmt.Sprint("?q=", starting["boot_id"]), nil)
	w.want(200, "register", "d", w.boot("decode", 1, 1, nil))
	w.want(200, "register", "odd", w.boot("prefill", 1, 1, jsonObject{"model": jsonObject{"name": "m", "revision": "r", "layers": 8}}))
	w.want(200, "pools", "?without=p", nil)
	w.want(200, "register", "later", w.boot("prefill", 1, 1, jsonObject{"endpoint": watched["endpoint"]}))
	w.want(200, "drain", "p", nil)
	var renewed engine.Renewed
	_, body := w.try("renew", watched["lease"].(string), nil)
	if err := json.Unmarshal(body, &renewed); err != nil {
		w.t.Error(err)
	}
	w.want(200, "register", "p", w.with(watched, jsonObject{"idle_for_drain": renewed.DrainingSince}))
}

func (w *witness) history() {
	server := registrytest.Start(w.t, registrytest.Options{Registry: registry.Options{MaxEvents: 4}})
	w.url = server.URL
	w.want(200, "cordon", "node-9", nil)
	w.want(200, "namespaces", "", nil)
	for _, revision := range []string{"a", "b"} {
		b := w.boot("both", 1, 1, jsonObject{"model": jsonObject{"name": "m", "revision": revision}})
		for _, ready := range []bool{true, false, true} {
			w.want(200, "register", revision, w.with(b, jsonObject{"ready": ready}))
			w.want(200, "events", "?since=2001-01-01T00:00:00Z", nil)
		}
	}
	w.want(200, "findings", "", nil)
	w.want(200, "findingMetrics", "", nil)
	testkit.Eventually(w.t, "the replica is in the roster", func() bool { return strings.Contains(server.Log(), "joined the roster") })
	server.Restart()
	http.DefaultClient.CloseIdleConnections()
	testkit.Eventually(w.t, "the events have a gap and an outage", func() bool {
		_, body := w.try("events", "", nil)
		return bytes.Contains(body, []byte(engine.GapRoom)) && bytes.Contains(body, []byte(engine.KindOutage))
	})
}

func (w *witness) feed() {
	w.url = registrytest.Start(w.t, registrytest.Options{}).URL
	lease := uuid.NewString()
	w.want(404, "renewFeed", lease, nil)
	w.want(200, "register", "prefill-1", w.boot("prefill", 1, 1, nil))
	example := w.object(w.operations["reportFeed"].at + "/requestBody/content/application~1json/example")
	w.want(200, "reportFeed", lease, example)
	w.want(204, "renewFeed", lease, nil)
	w.want(200, "findings", "", nil)
	_, body := w.try("reportFeed", lease, w.with(example, jsonObject{
		"host": "gateway", "selector": jsonObject{"role": "decode", "model": "m", "revision": "r", "labels": jsonObject{"zone": "a"}},
		"error": "no answer", "mixes_models": true, "omitted": 1, "problems": []string{"refused"},
		"switch": jsonObject{"number": 1, "old": []string{"a"}, "new": []string{"b"}},
	}))
	var feed engine.Feed
	testkit.Check(w.t, json.Unmarshal(body, &feed))
	w.want(200, "feeds", "", nil)
	w.want(200, "events", "", nil)
	w.want(204, "forgetFeed", feed.ID, nil)
	w.want(404, "forgetFeed", feed.ID, nil)
	w.want(204, "releaseFeed", lease, nil)
}

func (w *witness) wantNotModified(operation, target string) {
	w.header = http.Header{"If-None-Match": {w.want(200, operation, target, nil).Get("ETag")}}
	w.want(304, operation, target, nil)
	w.header = nil
}

func (w *witness) pairing() {
	w.url = registrytest.Start(w.t, registrytest.Options{}).URL
	const pair = "?producer=p&consumer=d"
	transfer := jsonObject{"producer": "p", "consumer": "d", "producer_dp": 0, "consumer_dp": 0, "callback_url": "http://192.0.2.1/kv"}
	ask := func(plan, handshake, route int) {
		w.t.Helper()
		w.want(plan, "plan", pair, nil)
		w.want(handshake, "handshake", pair, nil)
		w.want(route, "transfer", "", transfer)
	}
	ask(404, 404, 404)
	for _, connector := range engine.Connectors() {
		// Only some connectors let two replicas of one head feed one worker.
		tp := map[engine.Connector]int{engine.Generic: 1, engine.Ascend: 1}[connector] + 1
		w.want(200, "register", "p", w.boot("prefill", tp, tp, jsonObject{"connector": connector}))
		w.want(200, "register", "d", w.boot("decode", 1, 1, jsonObject{"connector": connector}))
		ask(200, 200, 200)
	}
	w.wantNotModified("handshake", pair)
	twin := jsonObject{"connector": engine.Ascend, "workers": []jsonObject{{"rank": jsonObject{}, "host": "a", "ports": jsonObject{"rpc": 1}, "engine_id": "one"}}}
	w.want(200, "register", "twin-p", w.boot("prefill", 1, 1, twin))
	w.want(200, "register", "twin-d", w.boot("decode", 1, 1, twin))
	w.want(200, "plan", "?producer=twin-p&consumer=twin-d", nil)
	w.want(200, "pools", "", nil)
	w.want(200, "register", "p", w.boot("prefill", 1, 1, jsonObject{"connector": engine.NIXL}))
	ask(200, 422, 422)
	w.want(200, "findings", "", nil)
	w.want(200, "pools", "", nil)
	w.want(200, "register", "p", w.boot("prefill", 2, 1, jsonObject{"connector": engine.SGLang}))
	ask(200, 409, 409)
	w.want(204, "evict", "p", nil)
	ask(200, 410, 410)
}

func (w *witness) access() {
	file := filepath.Join(w.t.TempDir(), "tokens.yaml")
	bearer := func(name, namespace string, role api.Role) http.Header {
		secret, err := token.Add(file, api.Grant{Name: name, Role: role, Namespaces: []string{namespace}})
		if err != nil {
			w.t.Fatal(err)
		}
		return http.Header{"Authorization": {"Bearer " + secret}}
	}
	admin, stranger := bearer("ops", "default", api.Admin), bearer("stranger", "other", api.Admin)
	roles := []string{"router", "worker", "admin"}
	holders := []http.Header{bearer("routers", "default", api.Router), bearer("nodes", "default", api.Worker), admin}
	guarded := registrytest.Start(w.t, registrytest.Options{TokenFile: file}).URL
	open := registrytest.Start(w.t, registrytest.Options{}).URL
	for operation, op := range w.operations {
		w.url, w.header = guarded, nil
		if !strings.HasPrefix(op.template, "/v1/") {
			w.want(200, operation, "", nil)
			continue
		}
		w.want(401, operation, "p", nil)
		w.header = stranger
		if strings.Contains(op.template, "{namespace}") {
			w.want(403, operation, "p", nil)
		}
		least := slices.Index(roles, w.leastRole(operation))
		if least > 0 {
			w.header = holders[least-1]
			w.want(403, operation, "p", nil)
		}
		w.header = holders[least]
		res, body := w.try(operation, "p?unknown=1", nil)
		want := fmt.Sprint("takes ", w.queryParameters(operation))
		if res.StatusCode != http.StatusBadRequest || !bytes.Contains(body, []byte(want)) {
			w.t.Errorf("%s with an unknown parameter: got %d %s, want 400 and %q", operation, res.StatusCode, body, want)
		}
		testkit.Eventually(w.t, "the metrics call that route "+operation, func() bool {
			_, metrics := w.try("metrics", "", nil)
			return bytes.Contains(metrics, fmt.Appendf(nil, `code="invalid",operation=%q`, operation))
		})
	}
	// Every route has its series from the start.
	_, metrics := w.try("metrics", "", nil)
	for _, match := range regexp.MustCompile(`code="ok",operation="(\w+)"`).FindAllStringSubmatch(string(metrics), -1) {
		if _, documented := w.operations[match[1]]; !documented {
			w.t.Fatalf("the operation %s is not documented", match[1])
		}
	}
	w.url, w.header = guarded, admin
	w.want(200, "register", "p", w.boot("prefill", 1, 1, nil))
	w.want(200, "drain", "p", nil)
	w.want(200, "cordon", "192.0.2.10", jsonObject{"reason": "new driver"})
	w.want(200, "cordons", "", nil)
	w.want(200, "namespaces", "", nil)
	w.want(200, "events", "", nil)
	w.want(200, "get", "p", nil)
	w.want(204, "uncordon", "192.0.2.10", nil)
	w.want(200, "cordon", "192.0.2.11", nil)
	w.want(200, "register", "wide", w.boot("prefill", 128, 1, nil))
	w.header = holders[1]
	own := w.boot("prefill", 1, 1, nil)
	w.want(200, "register", "wide", own)
	w.want(200, "drain", "wide", jsonObject{"boot_id": own["boot_id"]})
	w.header = admin
	var exported jsonObject
	_, body := w.try("export", "", nil)
	testkit.Check(w.t, json.Unmarshal(body, &exported))
	w.want(200, "import", "", exported)
	w.url, w.header = open, http.Header{"Origin": {"http://other.example"}}
	for _, operation := range []string{"metrics", "status", "namespaces", "resolve", "findingMetrics"} {
		w.want(403, operation, "", nil)
	}
}

func (w *witness) limits() {
	w.url = registrytest.Start(w.t, registrytest.Options{
		Registry: registry.Options{QuotaBytes: 256 << 10, MaxEngines: 1, Settle: time.Hour},
	}).URL
	w.want(200, "register", "p", w.boot("prefill", 1, 1, nil))
	w.want(200, "get", "p", nil)
	w.want(200, "status", "", nil)
	w.want(503, "targets", "", nil)
	w.want(429, "register", "another", w.boot("prefill", 1, 1, nil))
	w.want(413, "register", "p", w.boot("prefill", 5000, 0, nil))
	large := jsonObject{"host": "192.0.2.10", "ports": jsonObject{"rpc": 1}, "payload": make([]byte, 300<<10)}
	w.want(507, "register", "p", w.boot("prefill", 1, 0, jsonObject{"workers": []jsonObject{large}}))
}

func (w *witness) outage() {
	cluster, err := testcluster.Start(w.t.Context(), testcluster.Options{Members: 1, Direct: true})
	testkit.Check(w.t, err)
	defer cluster.Close()
	w.url = registrytest.Start(w.t, registrytest.Options{EtcdEndpoints: []string{cluster.Members[0].Addr}}).URL
	testkit.Eventually(w.t, "the replica has read etcd", func() bool {
		_, err := testkit.Get(w.t.Context(), w.url+"/readyz")
		return err == nil
	})
	w.want(200, "register", "p", w.boot("prefill", 1, 1, nil))
	cluster.KillEtcd()
	testkit.Eventually(w.t, "replies are stale", func() bool { return w.want(200, "get", "p", nil).Get(engine.HeaderStale) != "" })
	w.want(503, "get", "nobody", nil)
	w.want(200, "status", "", nil)
}
