package main

import (
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
)

func TestDrainByHostAndLabel(t *testing.T) {
	sh := newShell(t)
	zone := func(name string) func(*engine.Registration) {
		return func(r *engine.Registration) { r.Labels = map[string]string{"zone": name} }
	}
	sh.publish("p0", engine.Prefill, 1, "Node-A", zone("a"))
	sh.publish("p1", engine.Prefill, 1, "node-b", zone("b"))
	sh.publish("d1", engine.Decode, 1, "node-b", zone("b"))
	sh.publish("d0", engine.Decode, 1, "", zone("a"), func(r *engine.Registration) {
		r.Workerless, r.Workers, r.Endpoint = true, nil, "http://node-a:8000"
	})
	// Another revision cannot stand in for this one.
	sh.publish("canary", engine.Both, 1, "node-c", func(r *engine.Registration) { r.Model.Revision = "next" })
	ready := func(names ...string) {
		t.Helper()
		sh.run(0, "ls", "--state", "ready", "-o", "name").printsOnly(names...)
	}

	sh.run(0, "drain", "--host", "node-a", "--dry-run").prints(`\Awould drain d0\nwould drain p0\n\z`)
	for code, commands := range map[int][][]string{
		1: {{"p0", "typo"}, {"--host", "node-z"}, {"--host", "node-a", "-l", "zone=b"}, {"p0", "--boot-id", uuid.NewString()}},
		2: {{}, {"p0", "--host", "node-a"}, {"-l", "zone"}, {"--host", "", "-l", "zone=a"}, {"p0", "--boot-id", ""}},
	} {
		for _, args := range commands {
			sh.run(code, append([]string{"drain"}, args...)...)
		}
	}
	ready("canary", "d0", "d1", "p0", "p1")

	if tr := sh.run(0, "drain", "--host", "node-a", "--reason", "new driver", "--sticky").prints(`^p0 is draining \(new driver\)`); strings.Contains(tr.stderr, "warning") {
		t.Errorf("a needless warning: %v", tr)
	}
	sh.run(0, "get", "p0", "--workers").prints("0x7f3a00000000")
	sh.run(1, "drain", "--label", "zone=b").remarks("without p1, org/model has no ready prefill", "without d1, org/model has no ready decode", "--yes")
	ready("canary", "d1", "p1")
	sh.run(0, "drain", "--label", "zone=b", "--yes").remarks("warning")
	sh.run(0, "drain", "canary").remarks("org/model@next has no ready prefill")
	ready()

	sh.publish("p0", engine.Prefill, 1, "node-a", zone("a"))
	sh.publish("p1", engine.Prefill, 1, "node-b", zone("b"))
	ready("p1")
	sh.run(0, "undrain", "--label", "zone=a", "-o", "json").prints(`"name": "d0"`, `"name": "p0"`)
	ready("d0", "p0", "p1")
}

func TestEvictSparesAnotherBoot(t *testing.T) {
	sh := newShell(t)
	old := sh.publish("p", engine.Prefill, 1, "192.0.2.1")
	current := sh.publish("p", engine.Prefill, 1, "192.0.2.1")
	sh.run(1, "evict", "p", "--boot-id", old.BootID).remarks("superseded", current.BootID)
	sh.run(2, "evict", "p", "--boot-id", "")
	sh.run(1, "evict", "q").remarks("kvregistry ls")
	sh.run(0, "evict", "p").prints(`^p is down \(evicted\)$`)
	sh.run(0, "ls").remarks("--state all").printsOnly()
}
