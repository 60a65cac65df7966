package server_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// recorder fills a release's server with every kind of thing that its format can store.
type recorder struct {
	caller
	recording
}

// record writes testdata/format-N from a release's binary.
func record(t *testing.T, binary string) {
	work := t.TempDir()
	data, tokens := filepath.Join(work, "data"), filepath.Join(work, "tokens.yaml")
	r := recorder{recording: recording{Tokens: map[string]string{}, Replies: object{}}}
	for role, namespace := range map[string]string{"admin": "*", "worker": "team", "router": "team"} {
		r.Tokens[role] = run(t, binary, "token", "--file", tokens, "--name", role, "--role", role, "--namespace", namespace)
	}
	server := testkit.Run(t, nil, binary, "serve", "--listen", "127.0.0.1:0", "--data-dir", data, "--tokens", tokens, "--settle", "0s")
	r.caller = caller{t, server.Await(`"url":"([^"]+)".*"listening"`), r.Tokens["admin"]}
	format := r.format("format")
	dir, err := filepath.Abs(fmt.Sprint("testdata/format-", format))
	check(t, err)
	check(t, os.Mkdir(dir, 0o755))

	r.storeLiveBoots()
	r.storeEndedBoots()
	paths := []string{"/v1/namespaces", team + "/engines?state=all", team + "/handshake?producer=p&consumer=d"}
	if format >= 2 {
		r.storeFormat2()
		if format >= 3 {
			r.storeFormat3()
			paths = append(paths, team+"/feeds")
		}
		paths = append(paths, team+"/cordons", team+"/events?limit=1000", team+"-2/events")
		run(t, binary, "export", filepath.Join(dir, "export.json"), "--server", r.url, "--token", r.token)
	}
	for _, b := range append(r.Ended, r.Live...) {
		paths = append(paths, b.Path, b.Path+"/history", b.Path+"/ranks")
	}
	for _, name := range []string{"large", "wide", "two-leases", "p", "d"} {
		paths = append(paths, team+"/engines/"+name+"/workers")
	}
	for _, path := range paths {
		r.Replies[path] = r.call(http.StatusOK, http.MethodGet, path, nil)
	}
	if code := server.Terminate(); code != 0 {
		t.Fatalf("the server exited with %d", code)
	}
	encoded, err := json.Marshal(r.recording)
	check(t, err)
	testkit.WriteFile(t, work, "recording.json", string(encoded))
	testkit.WriteFile(t, dir, "tokens.yaml", testkit.ReadFile(t, tokens))
	run(t, "tar", "-czf", filepath.Join(dir, "data.tar.gz"), "-C", work, "data", "recording.json")
}

func newBoot(name, role string, more object) boot {
	body := object{
		"boot_id": uuid.NewString(), "lease": uuid.NewString(), "ttl_seconds": 300, "seq": 7,
		"role": role, "connector": "nixl", "endpoint": "http://" + name + ".example:8000",
		"model": object{"name": "org/model", "layers": 4, "kv_heads": 8}, "workers": []object{newWorker(name, 0)},
	}
	maps.Copy(body, more)
	return boot{team + "/engines/" + name, body}
}

func newWorker(name string, tp int) object {
	return object{
		"rank": object{"tp": tp}, "host": name + ".example", "ports": object{"side_channel": 5600 + tp}, "engine_id": "id-" + name,
		"kv_base_addrs": []string{"0x7f3a00000000", "0xffffffffffffffff"}, "block_lens": []int{4096, 8192}, "memory_epoch": 3,
	}
}

// register adds the boot to a list, with the generation that its process would send from then on.
func (r *recorder) register(list *[]boot, b boot) boot {
	b.Body["generation"] = r.call(http.StatusOK, http.MethodPut, b.Path, b.Body)["engine"].(object)["generation"]
	*list = append(*list, b)
	return b
}

func (r *recorder) live(name, role string, more object) boot {
	return r.register(&r.Live, newBoot(name, role, more))
}

func (r *recorder) storeLiveBoots() {
	large := newWorker("large", 0)
	large["payload"] = bytes.Repeat([]byte("\x00\xffmore than one chunk"), 30_000)
	r.live("large", "prefill", object{
		"connector": "mooncake", "workers": []object{large}, "endpoint": "http://[2001:db8::1]:8100",
		"model":     object{"name": "org/model", "revision": "0123", "layers": 4, "kv_heads": 8, "mla": false},
		"kv":        object{"dtype": "bfloat16", "block_size": 16, "layout": "HND", "hash": "h"},
		"bootstrap": object{"host": "192.0.2.10", "port": 8998}, "parallel": object{"pp_layers": []int{4}, "dp_offset": 2},
		"features": []string{"replicated_heads"}, "labels": object{"zone": "東 <a>"}, "extra": object{"big": uint64(1<<64 - 1)},
	})

	// Both its record and its lease's are large enough to be stored compressed.
	workers, labels := make([]object, 512), object{}
	for i := range workers {
		workers[i], labels[fmt.Sprint(i%64)] = newWorker("wide", i), strings.Repeat("x", 1024)
	}
	r.live("wide", "both", object{"connector": "generic", "parallel": object{"tp": len(workers)}, "workers": workers, "labels": labels})

	shared := object{"boot_id": uuid.NewString(), "parallel": object{"tp": 2}}
	for tp := range 2 {
		shared["workers"] = []object{newWorker("two-leases", tp)}
		r.live("two-leases", "prefill", shared)
	}
	r.live("d", "decode", nil)
	r.live("incomplete", "prefill", object{"parallel": object{"tp": 2}})
	r.live("unready", "decode", object{"ready": false})
	r.live("workerless", "decode", object{"workerless": true, "workers": nil})
	r.register(&r.Live, boot{team + "-2/engines/d", newBoot("d", "decode", nil).Body})

	r.call(http.StatusOK, http.MethodPut, r.live("sticky", "prefill", nil).Path+"/drain", object{"reason": "new driver", "sticky": true})
	r.call(http.StatusOK, http.MethodPut, r.live("drained", "prefill", nil).Path+"/drain", nil)
	r.token = r.Tokens["worker"]
	leaving := r.live("leaving", "decode", nil)
	r.call(http.StatusOK, http.MethodPut, leaving.Path+"/drain", object{"boot_id": leaving.Body["boot_id"], "reason": "SIGTERM"})
	r.token = r.Tokens["admin"]
}

func (r *recorder) storeEndedBoots() {
	for range 40 { // The history keeps 32 boots, and only a digest of each earlier one.
		r.register(&r.Superseded, newBoot("p", "prefill", nil))
	}
	r.live("p", "prefill", nil)
	r.call(http.StatusNoContent, http.MethodDelete, r.register(&r.Ended, newBoot("evicted", "decode", nil)).Path, nil)
	r.call(http.StatusNoContent, http.MethodDelete, r.register(&r.Ended, newBoot("stopped", "decode", nil)).lease(), nil)
	r.call(http.StatusNoContent, http.MethodDelete, r.register(&r.Ended, newBoot("crashed", "decode", nil)).lease()+"?reason=crashed", nil)

	expired := newBoot("expired", "decode", object{"ttl_seconds": 2})
	r.call(http.StatusOK, http.MethodPut, expired.Path, expired.Body)
	revision := func() any {
		return r.call(http.StatusOK, http.MethodGet, "/v1/status", nil)["etcd"].(object)["revision"]
	}
	testkit.Eventually(r.t, "the lease lapses", func() bool {
		return r.call(http.StatusOK, http.MethodGet, expired.Path, nil)["state"] == "down"
	})
	lapsedAt := revision()
	testkit.Eventually(r.t, "the reaper stores the time of the expiry", func() bool { return revision() != lapsedAt })
	r.Replies[expired.Path+"/history"] = r.call(http.StatusOK, http.MethodGet, expired.Path+"/history", nil)
}

func (r *recorder) storeFormat2() {
	r.live("every-field", "decode", object{
		"model": object{"name": "org/model", "hybrid": true},
		"kv": object{
			"fabric": "ib0", "dtype_setting": "auto", "transfer_backend": "mooncake", "engine_version": "0.35.0",
			"model_path": "/models/m", "model_dtype": "bfloat16", "attention_backend": "FLASH_ATTN", "draft": "none",
		},
		"ready": false, "unready_reason": "loading", "warnings": []string{"slow"},
	})
	r.live("provisional", "decode", object{"provisional": true, "workers": nil})
	idle := r.live("cordoned", "decode", object{"watches_work": true})
	idle.Body["idle_for_drain"] = r.call(http.StatusOK, http.MethodPut, team+"/cordons/cordoned.example",
		object{"reason": "bad NIC"})["at"]
	r.call(http.StatusOK, http.MethodPut, idle.Path, idle.Body)
	r.call(http.StatusOK, http.MethodPut, team+"/cordons/192.0.2.99", nil)

	killed := r.register(&r.Ended, newBoot("killed", "decode", nil))
	r.call(http.StatusNoContent, http.MethodDelete, killed.lease()+"?scope=boot&reason=crashed&exit_code=137&signal=SIGKILL", nil)

	// A later boot takes an endpoint and ends, and yields it when the first owner renews.
	owner := r.live("owner", "decode", nil)
	taker := r.register(&r.Ended, newBoot("taker", "decode", object{"endpoint": owner.Body["endpoint"]}))
	r.call(http.StatusNoContent, http.MethodDelete, taker.lease(), nil)
	testkit.Eventually(r.t, "the endpoint is given back", func() bool {
		r.call(http.StatusOK, http.MethodPost, owner.lease()+"/renew", nil)
		return r.call(http.StatusOK, http.MethodGet, owner.Path, nil)["state"] == "ready"
	})
}

func (r *recorder) storeFormat3() {
	r.live("every-field-3", "decode", object{
		"model": object{"name": "org/model", "weights": "v1:0123", "context_length": 4096},
		"kv":    object{"draft_model": "org/draft", "hybrid_manager": false, "sliding_window_dtype": "auto", "transfer_mode": "request"},
		"kv_events": []object{
			{"dp": 1, "endpoint": "tcp://192.0.2.1:5557", "replay_endpoint": "tcp://192.0.2.1:5657", "topic": "kv@a@m", "block_size": 16},
		},
		"age_ms": 60_000, "node": object{
			"name": "gpu-1", "rank": 1, "addresses": []string{"192.0.2.1", "2001:db8::2"},
			"port": 7601, "side_channels": []object{{"host": "192.0.2.1", "port": 5600}},
		},
	})
	r.call(http.StatusOK, http.MethodPut, team+"/feed-leases/"+uuid.NewString(), object{
		"kind": "smg", "router": "http://127.0.0.1:30000", "host": "gateway", "selector": object{"model": "org/model"}, "ttl_seconds": 300,
		"models":  []object{{"model": "org/model", "prefill": 1, "decode": 1, "engines": []string{"d", "p"}}},
		"engines": []object{{"name": "large", "status": "failed", "against": "d", "leg": "decode", "reason": "no answer"}},
		"switch":  object{"number": 1, "old": []string{"wide"}, "new": []string{"p"}},
	})
	// It returns as after a wipe.
	then := "2026-01-01T00:00:00Z"
	r.live("restored", "decode", object{
		"generation": 1, "drain": object{"reason": "slow GPU", "at": then}, "cordon": object{"host": "restored.example", "at": then},
	})
}
