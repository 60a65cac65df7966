package main

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"path/filepath"
)

// sglangWheel is the release that `make bench` fetches.
const sglangWheel = "sglang-1.0.1"

// startSGLang runs SGLang's own bootstrap server class, with one producer's ranks in it.
func (b *bench) startSGLang(ctx context.Context, ranks int) *process {
	interop := filepath.Join(b.root, "test", "interop")
	python := filepath.Join(interop, ".venv", "bin", "python")
	wheels, _ := filepath.Glob(filepath.Join(interop, ".venv-wheels", sglangWheel, "*.whl"))
	if len(wheels) == 0 {
		failf("%s is not installed: run make bench", sglangWheel)
	}
	port := b.freePort()
	script := filepath.Join(interop, "bootstrap_server.py")
	p := b.start(ctx, port, answers(port.Addr, "/health"), python, script, wheels[0], fmt.Sprint(port.Number))
	for rank := range ranks {
		if _, err := fetch(p.address, request(http.MethodPut, "/route", "", encode(map[string]any{
			"attn_tp_size": ranks, "attn_tp_rank": rank, "attn_cp_size": 1, "attn_cp_rank": 0, "attn_dp_size": 1, "attn_dp_rank": 0,
			"pp_size": 1, "pp_rank": 0, "system_dp_size": 1, "system_dp_rank": 0,
			"rank_ip": "192.0.2.1", "rank_port": firstPort + rank, "page_size": 16, "kv_cache_dtype": "bfloat16",
		}))); err != nil {
			failf("registering with %s: %w", sglangWheel, err)
		}
	}
	return p
}

// sglangHandshake does what a decoder does on meeting a producer: it asks for the topology, and then for
// each rank. A real decoder must connect first; this one keeps its connection, as kvregistry's client does.
func sglangHandshake(c *conn, ranks int) func() error {
	route := func(others, tp int) []byte {
		path := fmt.Sprintf("/route?prefill_dp_rank=%[1]d&prefill_cp_rank=%[1]d&target_pp_rank=%[1]d&target_tp_rank=%d", others, tp)
		return request(http.MethodGet, path, "", nil)
	}
	requests, wants := [][]byte{route(-1, -1)}, [][]byte{fmt.Appendf(nil, `"attn_tp_size": %d`, ranks)}
	for rank := range ranks {
		requests, wants = append(requests, route(0, rank)), append(wants, fmt.Appendf(nil, `"rank_port": %d`, firstPort+rank))
	}
	return func() error {
		for i, request := range requests {
			body, err := c.ask(request)
			if err != nil {
				return err
			}
			if !bytes.Contains(body, wants[i]) {
				return fmt.Errorf("wrong answer: want %s in %.200s", wants[i], body)
			}
		}
		return nil
	}
}
