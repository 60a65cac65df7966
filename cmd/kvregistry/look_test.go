package main

import (
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/mattn/go-runewidth"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestUsersTextCannotControlTheTerminal(t *testing.T) {
	sh := newShell(t)
	const hostile = "a\x1b[2J\u009b\u202e\r\nFORGED\t%s"
	sh.publish("p", engine.Prefill, 1, "192.0.2.1", func(r *engine.Registration) {
		r.Labels, r.Model.Name = map[string]string{"note": hostile}, "m\u202e"
	})
	sh.publish("d", engine.Decode, 1, "192.0.2.2")
	transcripts := []transcript{
		sh.run(0, "drain", "p", "--reason", hostile), sh.run(0, "ls", "-o", "wide"), sh.run(0, "ls", "-o", "json"),
		sh.run(0, "describe", "p").prints(`note=a\\x1b\[2J\\u009b\\u202e\\r\\nFORGED\\t%s`),
		sh.run(1, "explain", "p", "d"), sh.run(2, "explain", hostile, "d"), sh.start("", "watch").await("connected").transcript(),
	}
	for _, tr := range transcripts {
		text := tr.stdout + tr.stderr
		if strings.Contains(text, "\nFORGED") || strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
			t.Errorf("%q wrote %q", tr.args, text)
		}
	}
	var s engine.Summary
	sh.run(0, "get", "p", "-o", "json").decode(&s)
	if s.Labels["note"] != hostile {
		t.Errorf("JSON changed the label to %q", s.Labels["note"])
	}
}

func TestOutputFitsTheTerminal(t *testing.T) {
	sh := newShell(t)
	model := strings.Repeat("模型", 20)
	long := func(r *engine.Registration) { r.Model.Name, r.Model.KVHeads = model, 64 }
	sh.publish("a-prefill-with-a-name", engine.Prefill, 64, "gpu-17.rack-4.cluster.example", long)
	sh.publish("d", engine.Decode, 64, "192.0.2.2", long, func(r *engine.Registration) { r.Workers = r.Workers[:4] })

	narrow := sh.with("COLUMNS=80")
	for _, tr := range []transcript{
		narrow.run(0, "ls").prints(`^a-prefill-with-a-name +prefill +ready `, `missing tp=4`),
		narrow.run(1, "explain", "a-prefill-with-a-name", "d").prints(`32 of 64 producer workers`),
		narrow.run(0, "status"),
	} {
		for line := range strings.Lines(tr.stdout) {
			if runewidth.StringWidth(line) > 80 {
				t.Errorf("%q wrote a line that is too wide: %s", tr.args, line)
			}
		}
	}
	sh.run(0, "ls").prints(model, `gpu-17.rack-4.cluster.example`)
}

func TestStatusAndWarningsOfAnUnsettledRegistry(t *testing.T) {
	t.Parallel()
	var options registrytest.Options
	options.Registry.Settle = time.Hour
	sh := shellOn(t, registrytest.Start(t, options))
	sh.publish("p", engine.Prefill, 2, "192.0.2.1")
	sh.run(0, "status").prints(`^State: +UNSETTLED: \S`, `^Engines: +1 ready$`, `2 workers, 1 lease, 0 watchers`,
		`^Cache: +0 of \d+ entries`, `^etcd: +version 3\.\d+\.\d+, embedded, 1 member, has quorum$`, `^Space: .* of the quota`, `^Revision: .*compacted`)
	sh.run(0, "ls", "-o", "name").remarks("settling").printsOnly("p")
	sh.run(1, "get", "q").remarks("settling", "not_found")
}

func TestCompletionKnowsTheEngines(t *testing.T) {
	sh := newShell(t)
	for _, name := range []string{"prefill-0", "prefill-1", "decode-0"} {
		sh.publish(name, engine.Both, 1, "192.0.2.1")
	}
	const noFiles = ":4"
	sh.run(0, "__completeNoDesc", "describe", "pre").printsOnly("prefill-0", "prefill-1", noFiles)
	sh.run(0, "__completeNoDesc", "explain", "prefill-0", "").printsOnly("decode-0", "prefill-1", noFiles)
	sh.run(0, "__completeNoDesc", "describe", "prefill-0", "").printsOnly(noFiles)
	sh.run(0, "__completeNoDesc", "describe", "-n", "other", "").printsOnly(noFiles)
	sh.run(0, "__completeNoDesc", "ls", "-n", "").printsOnly("default", noFiles)
	sh.run(0, "completion", "bash").prints("__start_kvregistry")
	sh.registry.Stop()
	sh.run(0, "__completeNoDesc", "describe", "").printsOnly(noFiles)
	sh.run(0, "version").prints(`\Akvregistry \S+ \(go`)
}
