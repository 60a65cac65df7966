// Package enginetest is a stand-in for an inference engine, for tests of the
// agent and the feeds. It moves no KV cache, but it checks what a router sends as
// a real engine would.
package enginetest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/probe"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// Model is the model that every stand-in serves.
const Model = "stand-in"

// requestTime is long enough for requests to be in flight when an engine stops.
const requestTime = 20 * time.Millisecond

// Options describe a stand-in.
type Options struct {
	Role      engine.Role
	Connector engine.Connector
	// Host is where it listens, and RankHost what its bootstrap server gives for its ranks. Both default to 127.0.0.1.
	Host, RankHost string
	Port           int
	// BootstrapPort, if set, has a bootstrap server of the connector's protocol.
	BootstrapPort int
	// DP is the number of DP ranks, each of one worker. The default is 1.
	DP int
	// Model is served in place of the constant of that name, and Revision is its revision.
	// A decoder fails, and counts, a request whose producer has another of either.
	Model, Revision string
	// APIKey, if set, is needed for the routes under /v1, as in vLLM, and for SGLang's recorded ones.
	APIKey string
	// Recorded, if not nil, makes the stand-in describe itself with a real engine's replies. Its
	// members replace those of the same name in the replies, the served model, and the labels of vLLM's cache metric.
	Recorded map[string]any
	// KVEvents is what a Recorded stand-in says of its KV event sources, in its engine's form. It publishes none.
	KVEvents json.RawMessage `json:",omitempty"`
	// Rust takes the recorded replies from vLLM's Rust frontend.
	Rust bool
	// HealthTime is how long /health takes, and RequestTime how long a completion does.
	HealthTime, RequestTime time.Duration
}

// weights is what a producer and a decoder must agree on.
func (o Options) weights() string { return o.Model + "@" + o.Revision }

// URL is the stand-in's endpoint.
func (o Options) URL() string { return "http://" + o.address(o.Port) }

func (o Options) address(port int) string {
	return net.JoinHostPort(cmp.Or(o.Host, "127.0.0.1"), strconv.Itoa(port))
}

// Engine is one run of a stand-in. Its ranks' ports and ids are new in each.
type Engine struct {
	Options
	// Unhealthy makes /health answer 503.
	Unhealthy atomic.Bool
	// CannotTransfer makes a request fail at the decoder, as a blocked transfer port on either side does.
	CannotTransfer atomic.Bool
	// Probed counts the legs of probes, which Served leaves out.
	Probed atomic.Int64

	// Running and Tokens are the counts of requests and of generated tokens in vLLM's recorded metrics.
	Running, Tokens atomic.Int64

	switched atomic.Value
	id       string
	rankPort int
	served   atomic.Int64
	wrong    atomic.Int64
	servers  []*http.Server
	serving  sync.WaitGroup
}

var starts atomic.Int64

var errNoTransfer = errors.New("the transfer has failed")

// blocked stands for the weights of a producer that cannot transfer.
const blocked = "blocked"

func (e *Engine) offer() string {
	if e.CannotTransfer.Load() {
		return blocked
	}
	return e.weights()
}

// Start runs a stand-in inside the test's process, until Stop or the test's end.
func Start(t testing.TB, o Options) *Engine {
	t.Helper()
	e, err := Listen(o)
	testkit.Check(t, err)
	t.Cleanup(e.Stop)
	return e
}

// Listen is Start without a test. The stand-in runs until Stop.
func Listen(o Options) (*Engine, error) {
	o.DP, o.Model, o.RankHost = cmp.Or(o.DP, 1), cmp.Or(o.Model, Model), cmp.Or(o.RankHost, "127.0.0.1")
	e := &Engine{Options: o, id: uuid.NewString(), rankPort: 1024 + (os.Getpid()+int(starts.Add(1))*o.DP)%60000}
	err := e.serve(o.Port, e.guard(e.withRecorded(e.api())))
	if err == nil && o.BootstrapPort != 0 && o.BootstrapPort != o.Port {
		err = e.serve(o.BootstrapPort, e.bootstrap())
	}
	if err != nil {
		e.Stop()
	}
	return e, err
}

func (e *Engine) serve(port int, h http.Handler) error {
	network := "tcp4" // As in SGLang, a wildcard takes only its own IP version.
	if strings.Contains(e.Host, ":") {
		network = "tcp6"
	}
	l, err := net.Listen(network, e.address(port))
	if err == nil {
		s := &http.Server{Handler: h}
		e.servers = append(e.servers, s)
		e.serving.Go(func() { _ = s.Serve(l) })
	}
	return err
}

// Stop lets the requests in flight finish, and closes the ports.
func (e *Engine) Stop() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	for _, s := range e.servers {
		_ = s.Shutdown(ctx)
		_ = s.Close()
	}
	e.serving.Wait()
}

// RankPort is the port that a DP rank reports. Nothing listens on it.
func (e *Engine) RankPort(dp int) int { return e.rankPort + dp }

// Wrong counts the requests that came for another model, or from a producer with other weights.
func (e *Engine) Wrong() int { return int(e.wrong.Load()) }

func (e *Engine) guard(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		guarded := strings.HasPrefix(r.URL.Path, "/v1/") || e.Recorded != nil && strings.HasSuffix(r.URL.Path, "_info")
		if e.APIKey != "" && guarded && r.Header.Get("Authorization") != "Bearer "+e.APIKey {
			http.Error(w, "the API key is missing or wrong", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}

type object = map[string]any

func reply(mux *http.ServeMux, pattern string, body func(*http.Request) any) {
	mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
		v := body(r)
		if err, failed := v.(error); failed {
			status := http.StatusServiceUnavailable
			if errors.Is(err, errNoTransfer) {
				status = http.StatusInternalServerError
			}
			http.Error(w, err.Error(), status)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(v)
	})
}

func (e *Engine) api() http.Handler {
	mux, owner := http.NewServeMux(), "vllm"
	if e.Connector == engine.SGLang {
		owner = "sglang"
		// There is no model_path, from which a router would download a tokenizer.
		info := func(*http.Request) any { return object{"served_model_name": e.Model, "dp_size": e.DP} }
		reply(mux, "GET /server_info", info)
		reply(mux, "GET /model_info", info)
	} else {
		reply(mux, "GET /version", func(*http.Request) any { return object{"version": "0"} })
	}
	reply(mux, "GET /health", func(*http.Request) any {
		time.Sleep(e.HealthTime)
		if e.Unhealthy.Load() {
			return errors.New("unhealthy")
		}
		return object{}
	})
	reply(mux, "GET /v1/models", func(*http.Request) any {
		return object{"object": "list", "data": []object{{"id": e.Model, "object": "model", "owned_by": owner}}}
	})
	reply(mux, "GET /served", func(*http.Request) any { return e.served.Load() })
	reply(mux, "POST /v1/completions", e.complete)
	return mux
}

// Served returns how many requests the stand-in at url has taken since it started, or -1 if it is not there.
func Served(url string) int {
	body, err := testkit.Get(context.Background(), url+"/served")
	n := -1
	if err == nil {
		_ = json.Unmarshal([]byte(body), &n)
	}
	return n
}

type leg struct {
	Model    string `json:"model"`
	Host     string `json:"bootstrap_host"`
	Port     int    `json:"bootstrap_port"`
	Room     int64  `json:"bootstrap_room"`
	Transfer struct {
		EngineID  string `json:"remote_engine_id"`
		Bootstrap string `json:"remote_bootstrap_addr"`
		// Weights stands in for NIXL's compatibility hash.
		Weights string `json:"weights"`
	} `json:"kv_transfer_params"`
}

func (e *Engine) complete(r *http.Request) any {
	var l leg
	if err := json.NewDecoder(r.Body).Decode(&l); err != nil {
		return err
	}
	if r.UserAgent() == probe.UserAgent {
		e.Probed.Add(1)
	} else {
		e.served.Add(1)
	}
	if l.Model != "" && l.Model != e.Model {
		e.wrong.Add(1)
		return fmt.Errorf("a request for %s has reached an engine of %s", l.Model, e.Model)
	}
	time.Sleep(cmp.Or(e.RequestTime, requestTime))
	answer := object{"object": "text_completion", "model": e.Model, "choices": []object{{"index": 0, "text": string(e.Role)}}}
	if e.Role != engine.Decode {
		answer["kv_transfer_params"] = object{"remote_engine_id": e.id, "weights": e.offer()}
	} else if err := e.findProducer(r.Context(), l); err != nil {
		return fmt.Errorf("the decoder cannot find the request's KV: %w", err)
	}
	return answer
}

func (e *Engine) findProducer(ctx context.Context, l leg) error {
	switch {
	case e.Connector == engine.SGLang && l.Room != 0:
		return e.askWeights(ctx, "http://"+net.JoinHostPort(l.Host, strconv.Itoa(l.Port)))
	case e.Connector == engine.Mooncake && l.Transfer.Bootstrap != "":
		var byDP map[int]struct {
			EngineID string `json:"engine_id"`
		}
		body, err := testkit.Get(ctx, l.Transfer.Bootstrap+"/query")
		if err == nil {
			err = json.Unmarshal([]byte(body), &byDP)
		}
		if err == nil && byDP[0].EngineID != l.Transfer.EngineID {
			err = fmt.Errorf("the engine id %q is not the producer's", l.Transfer.EngineID)
		}
		if err != nil {
			return err
		}
		return e.askWeights(ctx, l.Transfer.Bootstrap)
	case e.Connector == engine.NIXL && l.Transfer.EngineID != "":
		return e.checkWeights(l.Transfer.Weights)
	default:
		return errors.New("the request does not name its producer")
	}
}

// askWeights goes on when the router hangs up, so that no wrong pair goes uncounted.
func (e *Engine) askWeights(ctx context.Context, bootstrap string) error {
	var weights string
	body, err := testkit.Get(context.WithoutCancel(ctx), bootstrap+"/weights")
	if err != nil {
		return err
	}
	if err := json.Unmarshal([]byte(body), &weights); err != nil {
		return err
	}
	return e.checkWeights(weights)
}

func (e *Engine) checkWeights(producers string) error {
	if producers == blocked || e.CannotTransfer.Load() {
		return errNoTransfer
	}
	if producers == e.weights() {
		return nil
	}
	e.wrong.Add(1)
	return fmt.Errorf("a wrong pair: the producer has %s, and the decoder %s", producers, e.weights())
}

func (e *Engine) bootstrap() http.Handler {
	mux := http.NewServeMux()
	reply(mux, "GET /weights", func(*http.Request) any { return e.offer() })
	reply(mux, "GET /health", func(*http.Request) any { return "OK" })
	reply(mux, "GET /route", func(r *http.Request) any {
		if dp, _ := strconv.Atoi(r.FormValue("prefill_dp_rank")); dp >= 0 {
			return object{"rank_ip": e.RankHost, "rank_port": e.RankPort(dp)}
		}
		if e.Recorded != nil {
			return e.recorded("sglang-route.json")
		}
		return object{"attn_tp_size": 1, "attn_cp_size": 1, "dp_size": e.DP, "pp_size": 1, "page_size": 64, "kv_cache_dtype": "bfloat16"}
	})
	reply(mux, "GET /query", func(*http.Request) any {
		byDP := map[int]object{}
		for dp := range e.DP {
			address := "tcp://" + net.JoinHostPort(e.RankHost, strconv.Itoa(e.RankPort(dp)))
			byDP[dp] = object{"engine_id": e.id, "worker_addr": object{"0": object{"0": address}}}
		}
		return byDP
	})
	return mux
}
