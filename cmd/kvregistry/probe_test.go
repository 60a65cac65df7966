package main

import (
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/cli/operate"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

// standIn starts one that needs the key "secret", and registers it.
func (sh *shell) standIn(name string, role engine.Role, changes ...func(*engine.Registration)) *enginetest.Engine {
	sh.Helper()
	o := enginetest.NewOptions(sh, role, engine.NIXL)
	o.APIKey = "secret"
	sh.publish(name, role, 1, "127.0.0.1", append(changes, func(r *engine.Registration) {
		r.Endpoint, r.Workers[0].Ports["side_channel"] = o.URL(), o.Port
	})...)
	return enginetest.Start(sh, o)
}

func TestProbeAPair(t *testing.T) {
	sh := newShell(t)
	p, d := sh.standIn("p", engine.Prefill), sh.standIn("d", engine.Decode)
	sh.run(1, "probe", "p", "d").prints(`p -> d: FAILS .*the API key is missing or wrong`)
	sh = sh.with("KVREGISTRY_PROBE_API_KEY=secret")
	sh.run(0, "probe", p.URL(), d.URL()).prints(`\Ap -> d: works, in \d+\.\d\d s$`)

	p.CannotTransfer.Store(true)
	sh.run(0, "drain", "p", "--yes")
	sh.run(1, "probe", "p", "d").prints(`the decode leg, to d, got status 500: .*the transfer has failed`)

	other := sh.standIn("other", engine.Decode, func(r *engine.Registration) { r.Model.Layers = 5 })
	sh.run(2, "probe", "p", "other").remarks("cannot pair", "kvregistry explain p other").printsOnly()
	if other.Probed.Load() > 0 {
		t.Error("a pair that fails got a request")
	}
	sh.run(2, "probe", "p", "nobody").remarks("nobody")
	for _, args := range [][]string{{}, {"p"}, {"p", "d", "--all"}, {"--all", "--router", p.URL()}, {"--router", "x:1"}, {"--all", "--timeout", "0"}} {
		sh.run(2, append([]string{"probe"}, args...)...).remarks("probe --help")
	}
}

func TestProbeAllTriesEachReadyEngineOnce(t *testing.T) {
	sh := newShell(t).with("KVREGISTRY_PROBE_API_KEY=secret")
	sh.run(2, "probe", "--all").remarks("no ready engine")
	engines := map[string]*enginetest.Engine{
		"p0": sh.standIn("p0", engine.Prefill), "p1": sh.standIn("p1", engine.Prefill), "whole": sh.standIn("whole", engine.Both),
		"d0": sh.standIn("d0", engine.Decode), "d1": sh.standIn("d1", engine.Decode),
		"doubtful": sh.standIn("doubtful", engine.Decode, func(r *engine.Registration) { r.Model.Revision = "abc" }),
		"misfit":   sh.standIn("misfit", engine.Decode, func(r *engine.Registration) { r.Model.Layers = 5 }),
	}
	sh.run(0, "probe", "--all").prints(`^p0 -> d0: works`, `^p1 -> d1: works`, `^whole: works`,
		`^doubtful: not tried`, `^misfit: not tried`, `^0 of 3 requests failed`)
	for name, e := range engines {
		if want := map[bool]int64{true: 1}[name != "doubtful" && name != "misfit"]; e.Probed.Load() != want {
			t.Errorf("%s got %d requests, want %d", name, e.Probed.Load(), want)
		}
	}
	sh.run(0, "probe", "p0", "doubtful").remarks("the pair is doubtful")

	engines["d1"].CannotTransfer.Store(true)
	var probes operate.Probes
	sh.run(1, "probe", "--all", "-o", "json").decode(&probes)
	if last := probes.Requests[2]; probes.Failed() != 1 || last.Failure == nil || last.Failure.At != "d1" || last.Failure.Leg != engine.Decode {
		t.Errorf("got %+v", probes)
	}
}
