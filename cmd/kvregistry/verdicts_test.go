package main

import (
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

func TestExplainSaysWhatItCouldNotCompare(t *testing.T) {
	sh := newShell(t)
	pages := func(size int) func(*engine.Registration) {
		return func(r *engine.Registration) { r.Connector, r.KV.BlockSize = engine.SGLang, size }
	}
	sh.publish("p", engine.Prefill, 1, "192.0.2.1", pages(32))
	sh.publish("silent", engine.Decode, 1, "192.0.2.2", pages(0))
	sh.publish("larger", engine.Decode, 1, "192.0.2.3", pages(64))
	sh.run(0, "explain", "p", "silent").prints(`can pair`, `Unchecked, .*kv\.dtype, kv\.block_size`)
	sh.run(1, "explain", "p", "larger").prints(`kv\.block_size is 32 on the producer and 64`, `Unchecked, .*kv\.dtype, kv\.dtype_setting`)
}

func TestWhatTwoEnginesClaimIsFlagged(t *testing.T) {
	sh := newShell(t)
	sameID := func(r *engine.Registration) { r.Connector, r.Workers[0].EngineID = engine.Ascend, "fixed" }
	sh.publish("p0", engine.Prefill, 1, "192.0.2.1", sameID)
	sh.publish("p1", engine.Prefill, 1, "192.0.2.2", sameID)
	sh.publish("d", engine.Decode, 1, "192.0.2.3", sameID)
	const claim = "d, p0, p1 each claim the engine id fixed"
	sh.run(0, "ls", "--role", "decode").remarks(claim)
	sh.run(0, "describe", "p1").prints(`^Conflict: +` + claim)
	sh.run(1, "explain", "p0", "d").prints(`ascend refuses a peer with its own id`, claim)
}

func TestAStartingEngineItsExitAndAnEndpointsHolderAreShown(t *testing.T) {
	sh := newShell(t)
	var lease string
	sh.publish("new", "", 1, "", func(r *engine.Registration) {
		r.Spec, r.Workers, r.Provisional, lease = engine.Spec{}, nil, true, r.Lease
	})
	sh.run(0, "ls").prints(`^new +\? +incomplete +\? .*starting$`)
	sh.run(0, "describe", "new").prints(`^State: +incomplete \(starting\)$`, `^Spec: +provisional`, `^Model: +not known yet$`)
	testkit.Check(t, sh.fleet.EndBoot(sh.Context(), lease, engine.Exit{Reason: engine.ReasonCrashed, Code: new(137), Signal: "SIGKILL"}))
	sh.run(0, "describe", "new").prints(`crashed \(exit code 137, SIGKILL\)`)

	sameEndpoint := func(r *engine.Registration) { r.Endpoint = "http://node.example:8000" }
	sh.publish("first", engine.Prefill, 1, "192.0.2.1", sameEndpoint)
	sh.publish("second", engine.Prefill, 1, "192.0.2.2", sameEndpoint)
	sh.run(0, "describe", "first").prints(`endpoint_taken by second`, `^Endpoint: .*held by second$`)
}
