package main

import (
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
)

func TestExplainTakesWhatALogLineHas(t *testing.T) {
	sh := newShell(t)
	old := sh.publish("p", engine.Prefill, 2, "2001:db8::1")
	p := sh.publish("p", engine.Prefill, 2, "2001:db8::1")
	sh.publish("d", engine.Decode, 4, "192.0.2.20")

	for _, producer := range []string{"p", "'p',", "id-" + p.BootID, "[2001:db8::1]:5601", "tcp://[2001:DB8::1]:5600", "2001:db8::1", "http://p.example:8000/v1/completions"} {
		sh.run(0, "explain", producer, "192.0.2.20:5603").prints(`\Ap -> d: can pair$`, `^    tp  0 1 2 3\n  tp=0  T T \. \.\n  tp=1  \. \. T T$`)
	}
	sh.run(1, "explain", "id-"+old.BootID, "d").prints(`CANNOT pair`, `engine id of an earlier boot of p: `+old.BootID[:8]+`, superseded`)
	sh.run(1, "explain", "d", "p").prints(`role_mismatch`, "kvregistry explain p d")
	for _, unknown := range []string{"q", "192.0.2.20:1", "a b/c:d", "..."} {
		sh.run(2, "explain", unknown, "d").remarks(unknown).printsOnly()
	}
	sh.publish("d2", engine.Decode, 1, "192.0.2.20")
	sh.run(2, "explain", "p", "192.0.2.20").remarks("matches 2 engines")
}

func TestExplainNamesEveryObstacle(t *testing.T) {
	sh := newShell(t)
	sh.publish("p", engine.Prefill, 2, "192.0.2.10", func(r *engine.Registration) { r.Model.Revision, r.KV.BlockSize = "abc", 32 })
	sh.publish("d", engine.Decode, 4, "192.0.2.20", func(r *engine.Registration) { r.KV.BlockSize, r.Workers = 16, r.Workers[:2] })
	sh.run(1, "explain", "p", "d").prints(
		`\Ap -> d: CANNOT pair$`, `- kv_mismatch: `, `- d is incomplete \(missing tp=2, tp=3\)$`,
		`^  model.revision +abc +\(not given\)$`, `^  kv.block_size +32 +16$`)

	sh.publish("d", engine.Decode, 2, "192.0.2.20", func(r *engine.Registration) { r.Model.Revision = "abc" })
	sh.run(0, "drain", "p")
	sh.run(0, "explain", "p", "d").prints(`draining, so routers skip it`)
	sh.run(0, "evict", "p")
	var e operate.Explanation
	sh.run(1, "explain", "p", "d", "-o", "json").decode(&e)
	if e.CanPair || !e.Plan.Compatible || e.Producer.Engine.Reason != engine.ReasonEvicted {
		t.Errorf("got %+v, want compatible specs and an evicted producer", e)
	}
}
