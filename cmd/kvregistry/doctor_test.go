package main

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
)

func dtype(name string) func(*engine.Registration) {
	return func(r *engine.Registration) { r.KV.DType = name }
}

func TestDoctorFailsOnlyWhenServingIsInDanger(t *testing.T) {
	sh := newShell(t)
	sh.publish("p", engine.Prefill, 1, "192.0.2.1")
	sh.run(1, "doctor").prints(`\ACRITICAL model_cannot_serve\n  - org/model cannot serve: it has no ready decode engine\n  Start one`)
	sh.run(2, "doctor", "-n", "typo").remarks("no engine in namespace typo", "-n picks another namespace: default").printsOnly()
	sh.run(2, "doctor", "-n", "typo", "-o", "json")
	sh.publish("d", engine.Decode, 1, "192.0.2.2")
	sh.run(0, "doctor").prints(`^INFO unchecked_pairs`, `^Nothing stops or endangers serving`)
	for i := range 12 {
		sh.publish(fmt.Sprint("d", i), engine.Decode, 2, fmt.Sprint("node-", i), func(r *engine.Registration) { r.Workers = r.Workers[:1] })
	}
	sh.run(1, "doctor").prints(`^WARNING missing_ranks\n  - d0 lacks 1 of its ranks`, `and 2 more, which --all lists`)
	sh.run(1, "doctor", "--all").prints(`- d9 lacks`)
	sh.run(1, "doctor", "-o", "json").prints(`"code": "missing_ranks"`)
	sh.run(0, "ls").prints(`^d0 .* ! missing tp=1$`, `^p [^!]*$`).remarks("kvregistry doctor")
	sh.registry.Stop()
	sh.run(2, "doctor")
}

func TestEventsInTheReadersZoneAndAcrossAnOutage(t *testing.T) {
	sh := newShell(t).with("TZ=UTC")
	sh.run(0, "events").remarks("No event matches").printsOnly()
	sh.publish("p", engine.Prefill, 1, "192.0.2.1")
	sh.run(0, "evict", "p", "--reason", "hung\x1b[2J")
	sh.run(0, "events", "--since", "1h").prints(`\A\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC  started +p  boot \w{8}, on 192.0.2.1`, `evicted +p  "hung\\x1b\[2J"`).remarks("The oldest event")
	sh.run(0, "events", "--until", "1h").printsOnly()
	sh.run(0, "events", "--kind", "Evicted", "--engine", "p", "--host", "192.0.2.1", "-o", "json").prints(`\A\{"at":.*"kind":"evicted".*\}\n\z`)
	for _, args := range [][]string{{"--since", "soon"}, {"--kind", "died"}, {"--host", ""}, {"-f", "--until", "1h"}} {
		sh.run(2, append([]string{"events"}, args...)...)
	}

	following := sh.start("", "events", "--follow", "--kind", "started,evicted,cordoned", "--request-timeout", "1s").await("evicted")
	sh.registry.Stop()
	following.await("disconnected")
	sh.registry.Restart()
	sh.run(0, "cordon", "node-z")
	if tr := following.await("cordoned").signal(syscall.SIGINT).exited(0); strings.Count(tr.stdout, "\n") != 3 {
		t.Errorf("want each event once, but %v", tr)
	}
}

func TestD7TheLastPrefillThatPairsGetsAWarning(t *testing.T) {
	sh := newShell(t)
	sh.publish("p", engine.Prefill, 1, "node-a", dtype("bfloat16"))
	sh.publish("odd", engine.Prefill, 1, "node-b", dtype("fp8"))
	sh.publish("d", engine.Decode, 1, "node-c", dtype("bfloat16"))
	const warning = "without p, org/model has no ready prefill engine that pairs"
	sh.run(1, "drain", "--host", "node-a").remarks(warning)
	sh.run(1, "cordon", "node-a").remarks(warning)
	sh.run(0, "drain", "--host", "node-b")
	sh.run(0, "undrain", "odd")
	sh.run(0, "evict", "p").remarks(warning)
}
