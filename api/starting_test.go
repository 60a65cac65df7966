package api_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// agentOf is the lease that an agent takes in a boot before it knows anything of the engine.
func agentOf(boot engine.Registration) engine.Registration {
	r := process(boot)
	r.Spec, r.Provisional, r.Ready, r.UnreadyReason = engine.Spec{}, true, new(false), engine.ReasonStarting
	return r
}

func TestAProvisionalSpecStandsUntilTheEngineFixesIt(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	last, boot := newBoot(1, 0xa000), newBoot(2, 0xb000)
	c.register("p", last)
	c.register("d", newDecoder(1))
	w := c.watch("")
	agent := agentOf(boot)
	c.register("p", agent)
	w.expect(last, "down/superseded")
	same(t, "provisional", w.expect(boot, "incomplete/starting").Provisional, true)
	for _, path := range []string{"engines/p/workers", "plan?producer=p&consumer=d", "handshake?producer=p&consumer=d&for=producer"} {
		c.get(path).refused(http.StatusConflict, engine.CodeIncomplete, "p is starting")
	}

	// Even a whole spec of a healthy engine is not routed to while it is a suggestion.
	agent.Spec, agent.Ready = newDecoder(4).Spec, new(true)
	agent.Workerless = true
	c.register("p", agent)
	same(t, "the suggested role", w.expect(boot, "incomplete/starting").Role, engine.Decode)

	c.register("p", boot)
	fixed := w.expect(boot, "ready")
	same(t, "the spec", fmt.Sprint(fixed.Role, fixed.Parallel.TP, fixed.Provisional), "prefill2 false")
	agent.Ready = new(false)
	same(t, "the role after another suggestion", c.register("p", agent).Role, engine.Prefill)
	w.expect(boot, "unready/starting")
	agent.Provisional = false
	c.put("p", agent).refused(http.StatusConflict, engine.CodeSpecConflict, "role")
}

func TestAProvisionalLeaseAloneKeepsNoEngineReady(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newDecoder(0)
	boot.Workerless = true
	agent := agentOf(boot)
	agent.Ready = new(true)
	c.register("d", agent)
	same(t, "the state", c.register("d", boot).State, engine.Ready)
	c.release(boot, "stopped")
	same(t, "the state", c.summary("d").State, engine.Incomplete)
}

func TestAFilteredWatchLosesAnEngineThatTurnsOutOtherwise(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	prefills, decodes := c.watch("role=prefill"), c.watch("role=decode")
	boot := newDecoder(1)
	agent := agentOf(boot)
	agent.Role = engine.Prefill
	c.register("e", agent)
	prefills.expect(boot, "incomplete/starting")
	c.register("e", boot)
	prefills.expect(boot, "down/expired")
	decodes.expect(boot, "unready/starting")
	c.quiet(prefills)
}

func TestLeasesAddWarningsAndAReason(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(2, 0xa000)
	first, second := process(boot, 0), process(boot, 1)
	first.Warnings, second.Warnings = []string{"b", "a"}, strings.Fields("b c d e f g h i")
	second.Ready, second.UnreadyReason = new(false), "asleep"
	c.register("p", first)
	s := c.register("p", second)
	same(t, "the summary", fmt.Sprintln(s.State, s.Reason, s.Warnings), "unready asleep [a b c d e f g h]\n")
	second.Ready, second.Warnings = nil, nil
	s = c.register("p", second)
	same(t, "the summary", fmt.Sprintln(s.State, s.Reason, s.Warnings), "ready  [a b]\n")

	for field, spoil := range map[string]func(*engine.Registration){
		"unready_reason": func(r *engine.Registration) { r.UnreadyReason = engine.ReasonEndpointTaken },
		"warnings has 9": func(r *engine.Registration) { r.Warnings = slices.Repeat([]string{"a"}, 9) },
		"of warnings":    func(r *engine.Registration) { r.Warnings = []string{strings.Repeat("a", 513)} },
		"provisional":    func(r *engine.Registration) { r.Provisional = true },
	} {
		bad := first
		spoil(&bad)
		c.put("p", bad).refused(http.StatusBadRequest, engine.CodeInvalid, field)
	}
}

func TestAnEngineIsIdleOnlyForTheDrainThatItsAgentSaw(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	boot := newBoot(1, 0xa000)
	drain := func() engine.Summary { return decoded[engine.Summary](c.do(http.MethodPut, "engines/p/drain", nil)) }
	since := func() time.Time { return decoded[engine.Renewed](c.renew(boot)).DrainingSince }
	c.register("p", boot)
	same(t, "the work that nobody watches", drain().Work, "")
	boot.WatchesWork = true
	same(t, "the work", c.register("p", boot).Work, engine.Busy)
	boot.IdleForDrain = since()
	same(t, "the work", c.register("p", boot).Work, engine.Idle)

	same(t, "the work without a drain", decoded[engine.Summary](c.do(http.MethodDelete, "engines/p/drain", nil)).Work, "")
	same(t, "no drain", since().IsZero(), true)
	c.do(http.MethodPut, "cordons/node-0.example", nil).is(http.StatusOK)
	same(t, "the work under a later cordon", c.summary("p").Work, engine.Busy)
	boot.IdleForDrain = since()
	same(t, "the work", c.register("p", boot).Work, engine.Idle)
}

func TestAnExitEndsTheWholeBootAndIsRemembered(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	stopped, crashed := newBoot(1, 0xa000), newDecoder(0)
	stopped.Model.Revision = "r1"
	crashed.Workerless, crashed.Endpoint = true, "http://node-7.example:8000"
	agent := agentOf(stopped)
	c.register("e", stopped)
	c.register("e", agent)
	for query, phrase := range map[string]string{
		"exit_code=0": "scope=boot", "scope=boot&exit_code=256": "exit_code", "scope=boot&exit_code=x": "exit_code",
		"scope=boot&signal=9": "signal",
	} {
		c.do(http.MethodDelete, "leases/"+agent.Lease+"?"+query, nil).refused(http.StatusBadRequest, engine.CodeInvalid, phrase)
	}
	c.release(agent, "stopped&scope=boot&exit_code=0")
	same(t, "the reason", c.get("engines/e/workers").refused(http.StatusGone, engine.CodeDown).Reason, "stopped")
	c.renew(stopped).refused(http.StatusNotFound, engine.CodeLeaseNotFound)
	c.register("e", crashed)
	c.release(crashed, "crashed&exit_code=137&signal=SIGKILL")
	c.register("e", newDecoder(1))

	var got string
	for _, b := range decoded[engine.History](c.get("engines/e/history")).Boots[1:] {
		got += fmt.Sprintln(b.Reason, *b.ExitCode, b.Signal, b.Revision, b.Hosts)
	}
	same(t, "the history", got, "crashed 137 SIGKILL  [node-7.example]\nstopped 0  r1 [node-0.example]\n")
}
