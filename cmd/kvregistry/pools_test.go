package main

import (
	"testing"

	"github.com/kvregistry/kvregistry/engine"
)

func revision(name string) func(*engine.Registration) {
	return func(r *engine.Registration) { r.Model.Revision = name }
}

func TestFollowingARollout(t *testing.T) {
	sh := newShell(t)
	sh.run(0, "pools").remarks("No ready engines").printsOnly()
	sh.run(1, "wait", "--timeout", "0").remarks("no such engine is ready, and 1 prefill and 1 decode are lacking")
	sh.publish("pa", engine.Prefill, 1, "node-a", revision("a"))
	sh.publish("da", engine.Decode, 1, "node-a", revision("a"))
	waiting := sh.start("", "wait", "--revision", "b", "--prefill", "2")
	sh.publish("pb0", engine.Prefill, 1, "node-b", revision("b"))
	sh.publish("pb1", engine.Prefill, 1, "node-b", revision("b"))

	sh.run(0, "pools").prints(`^\w{12} +org/model +a +\w+ +1: pa +1: da$`, `^In no pool: pb0, pb1, which cannot pair with da\n  - model_mismatch: model.revision is "b"`)
	sh.run(0, "ls", "--revision", "b", "-o", "name").printsOnly("pb0", "pb1")
	sh.run(0, "wait", "--revision", "b", "--prefill", "2", "--decode", "0", "-o", "json").prints(`"met": true`, `"unpaired": \[`)
	// There are three prefills and a decode, but not in one pool.
	sh.run(1, "wait", "--prefill", "2", "--timeout", "300ms").prints("In no pool").remarks("org/model@a has 1 prefill and 1 decode ready together, and 1 prefill and 0 decode are lacking")

	sh.publish("db", engine.Decode, 1, "node-b", revision("b"))
	waiting.wait().exited(0).prints(`^org/model@b has 2 prefill and 1 decode ready together$`)
	sh.run(2, "drain", "--model", "org/model", "--revision", "").remarks("--revision cannot be empty")
	sh.run(0, "drain", "--model", "org/model", "--revision", "a", "--yes")
	sh.run(0, "ls", "--state", "ready", "-o", "name").printsOnly("db", "pb0", "pb1")
	sh.run(0, "undrain", "--revision", "a").prints("^da is ready$", "^pa is ready$")
}

func TestWaitOutlastsAnOutageButNotAWrongQuestion(t *testing.T) {
	sh := newShell(t)
	sh.publish("b", engine.Both, 1, "node")
	for _, args := range [][]string{{"--prefill", "-1"}, {"--prefill", "0", "--decode", "0"}, {"--timeout", "-1s"}, {"-l", "zone"}} {
		sh.run(2, append([]string{"wait"}, args...)...)
	}
	sh.registry.Stop()
	waiting := sh.start("", "wait")
	sh.run(1, "wait", "--timeout", "500ms").remarks("no answer within 500ms")
	sh.registry.Restart()
	waiting.wait().exited(0)
}

func TestR10CordonHoldsTheHostAndAStickyDrainPointsToIt(t *testing.T) {
	sh := newShell(t)
	sh.publish("p0", engine.Prefill, 1, "node-a")
	sh.publish("p1", engine.Prefill, 1, "node-b")
	sh.run(0, "drain", "--host", "node-a", "--sticky", "--dry-run").remarks("`kvregistry cordon node-a`")
	sh.run(0, "cordon", "Node-A", "--dry-run").printsOnly("would", "drain", "p0")
	sh.run(1, "cordon", "node-a", "node-b").remarks("has no ready prefill", "nothing was cordoned", "--yes")
	sh.run(2, "cordon", "node-a", "node-b:8000").remarks("no scheme or port")
	sh.run(2, "cordon", "")
	sh.run(0, "cordons").remarks("No host is cordoned")

	sh.run(0, "cordon", "Node-A", "fe80::1%eth0", "--reason", "new driver").prints(`^node-a is cordoned$`, `^p0 is draining \(new driver\)`).remarks("no engine runs on fe80::1%eth0")
	sh.run(0, "cordons").prints(`^fe80::1%eth0 `, `^node-a +\d+s ago +new driver$`)
	sh.publish("new", engine.Prefill, 1, "node-a")
	sh.publish("p0", engine.Prefill, 1, "node-c")
	sh.run(0, "ls", "--state", "ready", "-o", "name").printsOnly("p0", "p1")
	sh.run(0, "undrain", "new").prints("its host node-a is cordoned")
	sh.run(0, "describe", "new").prints(`^Cordon: +on node-a`)
	sh.run(0, "uncordon", "node-a", "typo").prints("^new is ready$").remarks("typo had no cordon")
}
