package feed

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// Each fault is planted through an overlay, so the product has no switch for it.
func TestTheSimulationCatchesPlantedFaults(t *testing.T) {
	for _, fault := range []struct{ name, breaks, file, from, to string }{
		{"no wait for removals", wrongPair, "reconcile.go", `obstacles[m] = g.obstacle(m, outgoing)`, ``},
		{"no return after failed probes", ownCause, "candidates.go", ` || p.Answering()`, ``},
		{"no wait before a switch", switchRule, "hold.go", `g.Now.Sub(since) >= g.SwitchAfter && `, ``},
		{"a switch to an unreached pool", switchRule, "hold.go", `blind || g.probeResult(m.Worker).Answering()`, `true`},
		{"no memory of the model", keepsModel, "group.go", `g.Filter.Model, g.memory.model,`, `g.Filter.Model,`},
		{"no control", needsProof, "trial.go", `control.Done && !control.Worked() {`, `control.Done && !control.Worked() {
			return failed, control.Failure
		} else if false {`},
		{"no hold for a failed boot", keptOut, "verify.go", `v.Now.Sub(s.provedAt) < proofLasts`, `false`},
		{"no reason for a wait", givesReasons, "reconcile.go", `g.waitFor(obstacles[m], m)`, `_ = m`},
	} {
		t.Run(fault.name, func(t *testing.T) {
			overlay, err := testkit.Overlay(t.TempDir(), "internal/feed/"+fault.file, fault.from, fault.to)
			testkit.Check(t, err)
			args := []string{"test", "-vet=off", "-overlay", overlay, "-run", "Invariants", ".", "-runs", "1000"}
			out, _ := exec.CommandContext(t.Context(), "go", args...).CombinedOutput()
			if !strings.Contains(string(out), "broken: "+fault.breaks) {
				t.Errorf("the simulation does not say that this is broken: %s\n%s", fault.breaks, out)
			}
		})
	}
}
