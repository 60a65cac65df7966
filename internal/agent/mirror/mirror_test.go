package mirror

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/kvregistry/kvregistry/engine"
)

func readerOf(t *testing.T, k Kind, h http.HandlerFunc) Reader {
	s := httptest.NewServer(h)
	t.Cleanup(s.Close)
	return k.NewReader(s.Client(), engine.HostPort{Host: "127.0.0.1", Port: s.Listener.Addr().(*net.TCPAddr).Port})
}

func always(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

// replay answers as the recorded server last did, up to the line with the given note.
func replay(t *testing.T, file, until string) http.HandlerFunc {
	type exchange struct {
		Note, Method, Path, Response string
		Status                       int
	}
	text, err := os.ReadFile("testdata/" + file)
	if err != nil {
		t.Fatal(err)
	}
	var recorded []exchange
	for dec := json.NewDecoder(bytes.NewReader(text)); len(recorded) == 0 || recorded[len(recorded)-1].Note != until; {
		var e exchange
		if err := dec.Decode(&e); err != nil {
			t.Fatalf("looking for %q: %v", until, err)
		}
		recorded = append(recorded, e)
	}
	return func(w http.ResponseWriter, r *http.Request) {
		for _, e := range slices.Backward(recorded) {
			u, _ := url.Parse(e.Path)
			matches := e.Method == r.Method && u.Path == r.URL.Path
			for name := range u.Query() {
				matches = matches && u.Query().Get(name) == r.FormValue(name)
			}
			if matches {
				always(e.Status, e.Response)(w, r)
				return
			}
		}
		t.Errorf("nothing was recorded for %s", r.URL)
	}
}

func worker(dp, tp int, host string, port int) engine.Worker {
	return engine.Worker{Rank: engine.Rank{DP: dp, TP: tp}, Host: host, Ports: map[string]int{"zmq": port}}
}

func TestRecordedSGLangServers(t *testing.T) {
	sizes := engine.Parallel{DP: 2, PP: 1, TP: 2, PCP: 1, DCP: 1}
	all := []engine.Worker{worker(0, 0, "192.0.2.10", 17000), worker(0, 1, "192.0.2.10", 17001), worker(1, 0, "192.0.2.11", 17002), worker(1, 1, "192.0.2.11", 17003)}
	for _, c := range []struct {
		file, until string
		want        Reading
	}{
		{"sglang.jsonl", "sentinel with 3 of 4", Reading{}},
		{"sglang.jsonl", "rank query dp1 tp1", Reading{sizes, engine.KV{DType: "bfloat16", DTypeSetting: "bfloat16", BlockSize: 64}, all}},
	} {
		got, err := readerOf(t, SGLang, replay(t, c.file, c.until)).Read(t.Context())
		if diff := cmp.Diff(c.want, got); err != nil || diff != "" {
			t.Errorf("%s at %q: error %v, diff:\n%s", c.file, c.until, err, diff)
		}
	}
}

// sglangWith is a stand-in with the given topology, whose ranks' ports start at base.
func sglangWith(topology string, base, requests *atomic.Int64) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		requests.Add(1)
		if tp := r.FormValue("target_tp_rank"); tp == "-1" {
			_, _ = io.WriteString(w, topology)
		} else {
			fmt.Fprintf(w, `{"rank_ip": "192.0.2.10", "rank_port": %d%s}`, base.Load(), tp)
		}
	}
}

func TestAKnownSGLangEngineCostsTwoRequestsAndARestartIsSeen(t *testing.T) {
	var base, requests atomic.Int64
	reader := readerOf(t, SGLang, sglangWith(`{"attn_tp_size": 8, "dp_size": 1, "kv_cache_dtype": "auto"}`, &base, &requests))
	for _, step := range []struct{ base, requests int64 }{{100, 10}, {100, 2}, {100, 2}, {200, 11}, {200, 2}} {
		base.Store(step.base)
		got, err := reader.Read(t.Context())
		if err != nil || len(got.Workers) != 8 || got.Workers[7].Ports["zmq"] != int(step.base)*10+7 || got.KV.DType != "" {
			t.Fatalf("at base %d: got %+v, %v", step.base, got, err)
		}
		if n := requests.Swap(0); n != step.requests {
			t.Errorf("at base %d: %d requests, want %d", step.base, n, step.requests)
		}
	}
}

func TestARestartInTheMiddleOfAReadingGivesNoMixture(t *testing.T) {
	var base, requests atomic.Int64
	base.Store(100)
	server := sglangWith(`{"attn_tp_size": 4, "dp_size": 1}`, &base, &requests)
	got, err := readerOf(t, SGLang, func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("target_tp_rank") == "2" {
			base.Store(200)
		}
		server(w, r)
	}).Read(t.Context())
	if err == nil || len(got.Workers) > 0 {
		t.Errorf("got %+v, %v; want an error", got, err)
	}
}

func TestMooncakeGivesThePresentRanksInOrder(t *testing.T) {
	got, err := readerOf(t, Mooncake, always(200, `{
		"10": {"engine_id": "b", "worker_addr": {"0": {"1": "tcp://[2001:db8::1]:7003"}}},
		"2": {"engine_id": "a", "worker_addr": {"1": {"0": "tcp://node-1:7002"}, "0": {"0": "tcp://192.0.2.10:7001"}}}}`)).Read(t.Context())
	want := []engine.Worker{worker(2, 0, "192.0.2.10", 7001), worker(2, 1, "node-1", 7002), worker(10, 0, "2001:db8::1", 7003)}
	want[0].EngineID, want[1].EngineID, want[2].EngineID, want[2].Rank.PP = "a", "a", "b", 1
	if diff := cmp.Diff(Reading{Workers: want}, got); err != nil || diff != "" {
		t.Errorf("error %v, diff:\n%s", err, diff)
	}
}

func TestRepliesThatMakeNoSenseAreNamed(t *testing.T) {
	for _, c := range []struct {
		kind       Kind
		status     int
		body, want string
	}{
		{SGLang, 404, `{"detail":"Not Found"}`, "not a bootstrap server of the kind sglang"},
		{SGLang, 400, `Missing inputs for bootstrap server.`, "SGLang 0.5.10 or later"},
		{SGLang, 200, `{}`, "not a bootstrap server"},
		{SGLang, 200, `<html>`, "not a bootstrap server"},
		{SGLang, 200, `{"attn_tp_size": 4294967296, "dp_size": 4294967296}`, "want 1 to 4096 ranks"},
		{SGLang, 200, `{"attn_tp_size": -2, "dp_size": -2}`, "want 1 to 4096 ranks"},
		{Mooncake, 404, `404: Not Found`, "not a bootstrap server of the kind vllm-mooncake"},
		{Mooncake, 200, `{"0": {"worker_addr": {"0": {"0": ""}}}}`, "want tcp://host:port"},
	} {
		if _, err := readerOf(t, c.kind, always(c.status, c.body)).Read(t.Context()); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s answering %s: got %v, want %q", c.kind, c.body, err, c.want)
		}
	}
}
