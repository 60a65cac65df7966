package probe

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

const completed = `{"model": "m", "choices": [{"finish_reason": "length"}], "kv_transfer_params": {"remote_block_ids": [9007199254740993]}}`

// standIn is an engine that notes its legs, and answers as it is told.
type standIn struct {
	*httptest.Server
	summary engine.Summary
	answer  http.HandlerFunc
	mu      sync.Mutex
	bodies  []string
}

func says(status int, body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

func hangs(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }

func newStandIn(t *testing.T, role engine.Role, connector engine.Connector, answer http.HandlerFunc) *standIn {
	s, mux := &standIn{answer: answer}, http.NewServeMux()
	mux.HandleFunc("GET /v1/models", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer key" {
			w.WriteHeader(http.StatusUnauthorized)
		}
		_, _ = fmt.Fprintf(w, `{"data": [{"id": "served-by-%s"}]}`, role)
	})
	mux.HandleFunc("POST /v1/completions", s.complete)
	s.Server = httptest.NewServer(mux)
	t.Cleanup(s.Close)
	s.summary = engine.Summary{Name: string(role[:1]), State: engine.Ready, Spec: engine.Spec{
		Role: role, Connector: connector, Endpoint: s.URL, Model: engine.Model{Name: "m"}, KV: engine.KV{BlockSize: 128},
		Bootstrap: &engine.HostPort{Host: "127.0.0.1", Port: 1},
	}, Replicas: []engine.Replica{{EngineID: string(role), Host: "127.0.0.1", Ports: map[string]int{"side_channel": 1}}}}
	return s
}

func (s *standIn) complete(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	s.mu.Lock()
	s.bodies = append(s.bodies, string(body))
	s.mu.Unlock()
	var leg struct {
		Params struct{ Metaserver string } `json:"kv_transfer_params"`
	}
	_ = json.Unmarshal(body, &leg)
	if leg.Params.Metaserver != "" && s.answer == nil {
		if resp, err := http.Post(leg.Params.Metaserver, "", bytes.NewBufferString(`{"remote_block_ids": [7]}`)); err == nil {
			_ = resp.Body.Close()
		}
	}
	if s.answer == nil {
		says(http.StatusOK, completed)(w, r)
	} else {
		s.answer(w, r)
	}
}

func (s *standIn) got() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.bodies
}

var plain = Prober{APIKey: "key", Timeout: time.Minute}

func TestEveryConnectorGetsItsLegsWithANewPrompt(t *testing.T) {
	for connector, want := range map[engine.Connector]struct{ prefill, decode string }{
		engine.NIXL:            {`"do_remote_decode":true`, `[9007199254740993]`},
		engine.Ascend:          {`"min_tokens":1`, `[9007199254740993]`},
		engine.AscendHybrid:    {`"min_tokens":1`, `[9007199254740993]`},
		engine.MooncakePull:    {`"transfer_id"`, `"remote_bootstrap_addr"`},
		engine.Generic:         {`"transfer_id"`, `[9007199254740993]`},
		engine.NIXLPush:        {`"transfer_id"`, `"remote_request_id"`},
		engine.Mooncake:        {`"transfer_id"`, `"remote_bootstrap_addr"`},
		engine.FlagCX:          {`"transfer_id":"fgx-`, `"remote_port":1`},
		engine.SGLang:          {`"bootstrap_room"`, `"disagg_prefill_dp_rank"`},
		engine.AscendLayerwise: {`"remote_block_ids":[7]`, `"metaserver":"http://127.0.0.1:`},
	} {
		t.Run(string(connector), func(t *testing.T) {
			p, d := newStandIn(t, engine.Prefill, connector, nil), newStandIn(t, engine.Decode, connector, nil)
			var prompts []string
			for i := range 2 {
				if r := plain.Pair(t.Context(), &p.summary, &d.summary).Wait(); !r.Worked() {
					t.Fatal(r.Failure)
				}
				var first, second struct{ Model, Prompt string }
				_, _ = json.Unmarshal([]byte(p.got()[i]), &first), json.Unmarshal([]byte(d.got()[i]), &second)
				if first.Model != "served-by-prefill" || second.Model != "served-by-decode" || first.Prompt != second.Prompt ||
					!strings.Contains(p.got()[i], want.prefill) || !strings.Contains(d.got()[i], want.decode) {
					t.Fatalf("the legs are %s and %s", p.got()[i], d.got()[i])
				}
				prompts = append(prompts, first.Prompt)
			}
			if prompts[0][:64] == prompts[1][:64] || len(strings.Fields(prompts[0])) <= 128 {
				t.Errorf("want two prompts of over a block that begin differently: %q", prompts)
			}
		})
	}
}

func TestAFailureNamesItsLeg(t *testing.T) {
	closes := func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }
	redirects := http.RedirectHandler("/v1/models", http.StatusFound).ServeHTTP
	for name, test := range map[string]struct {
		connector       engine.Connector
		prefill, decode http.HandlerFunc
		timeout         time.Duration
		want            string
		inconclusive    bool
	}{
		"vLLM's error":             {decode: says(500, `{"error": {"message": "KV load\nfailed"}}`), want: "the decode leg, to d, got status 500: KV load failed"},
		"SGLang's error":           {connector: engine.SGLang, prefill: says(400, `{"message": "no"}`), decode: hangs, want: "the prefill leg, to p, got status 400: no"},
		"the other leg is aborted": {connector: engine.SGLang, prefill: hangs, decode: says(500, ""), want: "the decode leg, to d, got status 500: no message"},
		"a long page":              {decode: says(502, strings.Repeat("é", 1e6)), want: strings.Repeat("é", 200) + "…"},
		"no KV":                    {prefill: says(200, `{"choices": [{}]}`), want: "the prefill leg, to p, was answered without kv_transfer_params, so no KV would move"},
		"no tokens":                {decode: says(200, `{"error": {"message": "late"}}`), want: "was answered with no completion: late"},
		"no object":                {decode: says(200, `null`), want: "was answered with no completion: null"},
		"an abort":                 {decode: says(200, `{"choices": [{"finish_reason": "abort"}]}`), want: "ended with the finish_reason abort"},
		"a crash":                  {decode: closes, want: "the decode leg, to d, was cut off: EOF"},
		"a redirect":               {decode: redirects, want: "got status 302: no message"},
		"a full queue":             {decode: says(503, "full"), want: "got status 503: full", inconclusive: true},
		"a hung decoder":           {decode: hangs, timeout: 2 * time.Second, want: "the decode leg, to d, got no answer"},
		"two hung legs": {
			connector: engine.SGLang, prefill: hangs, decode: hangs, timeout: 2 * time.Second,
			want: "the prefill leg, to p, got no answer, nor did the decode leg",
		},
		"no callback": {
			connector: engine.AscendLayerwise, decode: hangs, timeout: 2 * time.Second,
			want: "the decode leg, to d, did not call back to 127.0.0.1", inconclusive: true,
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			connector := cmp.Or(test.connector, engine.NIXL)
			p, d := newStandIn(t, engine.Prefill, connector, test.prefill), newStandIn(t, engine.Decode, connector, test.decode)
			prober := Prober{APIKey: "key", Timeout: cmp.Or(test.timeout, time.Hour)}
			f := prober.Pair(t.Context(), &p.summary, &d.summary).Wait().Failure
			if f == nil || !strings.HasSuffix(f.Error(), test.want) || f.Inconclusive != test.inconclusive {
				t.Errorf("got %#v, want %q", f, test.want)
			}
		})
	}
}

func TestNoPrefillIsSentForADecoderThatCannotBeAsked(t *testing.T) {
	p, d := newStandIn(t, engine.Prefill, engine.NIXL, nil), newStandIn(t, engine.Decode, engine.NIXL, nil)
	check := func(prober Prober, want string) {
		f := prober.Pair(t.Context(), &p.summary, &d.summary).Wait().Failure
		if f == nil || f.Leg != engine.Decode || !f.Inconclusive || !strings.Contains(f.How, want) || len(p.got()) > 0 {
			t.Errorf("got %#v after the prefills %q, want %q", f, p.got(), want)
		}
	}
	check(Prober{Timeout: time.Minute}, "the API key is missing or wrong")
	d.summary.Endpoint = "http://127.0.0.1:1"
	check(plain, "connection refused")
}

func TestAProbeThatIsCalledOffStillHasItsBlocksPulled(t *testing.T) {
	ctx, callOff := context.WithCancel(t.Context())
	defer callOff()
	p := newStandIn(t, engine.Prefill, engine.NIXL, func(w http.ResponseWriter, r *http.Request) {
		callOff()
		says(http.StatusOK, completed)(w, r)
	})
	d := newStandIn(t, engine.Decode, engine.NIXL, hangs)
	if r := (Prober{APIKey: "key", Timeout: time.Hour}).Pair(ctx, &p.summary, &d.summary).Wait(); r.Worked() || len(d.got()) != 1 {
		t.Errorf("got %+v, and the decoder %q", r, d.got())
	}
}

func TestARouterThatAnswersWithAnotherModelFails(t *testing.T) {
	router := newStandIn(t, engine.Both, "", nil)
	if r := plain.Router(t.Context(), router.URL, "m").Wait(); !r.Worked() {
		t.Error(r.Failure)
	}
	const want = `the request to the router was answered by the model "m", and not by "large"`
	if f := plain.Router(t.Context(), router.URL, "large").Wait().Failure; f == nil || f.Error() != want {
		t.Errorf("got %v", f)
	}
}
