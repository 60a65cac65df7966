package enginetest

import (
	"embed"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

// RecordedModel is the model in the recorded replies.
const RecordedModel = "HuggingFaceTB/SmolLM2-135M-Instruct"

const recordedRepository = "models--HuggingFaceTB--SmolLM2-135M-Instruct"

//go:embed testdata/*.json testdata/*.txt
var recordings embed.FS

func recording(name string) []byte {
	text, err := recordings.ReadFile("testdata/" + name)
	if err != nil {
		panic(err)
	}
	return text
}

// ModelCache returns a folder for HF_HUB_CACHE that has the config.json of RecordedModel.
func ModelCache(t testing.TB) string {
	t.Helper()
	cache := t.TempDir()
	repository := filepath.Join(cache, recordedRepository)
	for path, text := range map[string]string{"refs/main": "12fd25f", "snapshots/12fd25f/config.json": string(recording("config.json"))} {
		testkit.Check(t, os.MkdirAll(filepath.Dir(filepath.Join(repository, path)), 0o755))
		testkit.WriteFile(t, repository, path, text)
	}
	return cache
}

// SwitchRole does what SGLang's /pd_role_switch does to its recorded replies: only /model_info follows it.
func (e *Engine) SwitchRole(role engine.Role) { e.switched.Store(role) }

// recorded returns a recorded object, with this stand-in's values in place of the real engine's.
func (e *Engine) recorded(name string) (members object) {
	_ = json.Unmarshal(recording(name), &members)
	return e.overlay(members)
}

func (e *Engine) overlay(members object) object {
	own := object{"disaggregation_mode": e.Role, "port": e.Port, "dp_size": e.DP, "disaggregation_bootstrap_port": e.BootstrapPort}
	for _, values := range []object{own, e.Recorded} {
		for key, value := range values {
			if _, has := members[key]; has {
				members[key] = value
			}
		}
	}
	return members
}

func (e *Engine) withRecorded(rest http.Handler) http.Handler {
	if e.Recorded == nil {
		return rest
	}
	mux := http.NewServeMux()
	mux.Handle("/", rest)
	if e.BootstrapPort == e.Port { // As in SGLang's Rust server.
		mux.Handle("/route", e.bootstrap())
	}
	if e.Connector == engine.SGLang {
		reply(mux, "GET /server_info", func(*http.Request) any {
			info := e.recorded("sglang-server_info.json")
			info["kv_events"] = e.KVEvents
			return info
		})
		reply(mux, "GET /model_info", func(*http.Request) any {
			info := e.recorded("sglang-model_info.json")
			if role := e.switched.Load(); role != nil {
				info["disaggregation_mode"] = role
			}
			return info
		})
		reply(mux, "GET /v1/models", func(*http.Request) any {
			model := e.overlay(object{"id": RecordedModel, "owned_by": "sglang", "max_model_len": 8192})
			return object{"object": "list", "data": []object{model}}
		})
		return mux
	}
	frontend := "vllm-"
	if e.Rust {
		frontend = "vllm-rs-"
	}
	reply(mux, "GET /version", func(*http.Request) any { return e.recorded(frontend + "version.json") })
	reply(mux, "GET /v1/models", func(*http.Request) any { return e.recordedModels(frontend + "models.json") })
	reply(mux, "GET /kv_event_sources", func(*http.Request) any { return e.KVEvents })
	reply(mux, "GET /load", func(*http.Request) any { return object{"server_load": 0} })
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, _ *http.Request) {
		metrics := running.ReplaceAll(recording(frontend+"metrics.txt"), fmt.Appendf(nil, "$1 %d", e.Running.Load()))
		for label, value := range e.Recorded {
			metrics = regexp.MustCompile(`\b`+label+`="[^"]*"`).ReplaceAll(metrics, fmt.Appendf(nil, `%s="%v"`, label, value))
		}
		_, _ = w.Write(fmt.Appendf(metrics, "vllm:generation_tokens_total %d\n", e.Tokens.Load()))
	})
	return mux
}

var running = regexp.MustCompile(`(vllm:num_requests_running\{.*\}) \S+`)

func (e *Engine) recordedModels(name string) object {
	models := e.recorded(name)
	e.overlay(models["data"].([]any)[0].(object))
	return models
}
