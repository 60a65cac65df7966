package api_test

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

// findings lists those that stop or endanger serving.
func (c caller) findings() string {
	c.t.Helper()
	var lines []string
	for _, f := range decoded[engine.Findings](c.get("findings")).Findings {
		if f.Severity != engine.SeverityInfo {
			lines = append(lines, fmt.Sprint(f.Code, f.Engines))
		}
	}
	return strings.Join(lines, " ")
}

func TestFindingsFollowTheFleetAndTheMetricCountsTheSame(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	same(t, "an empty fleet", string(c.get("findings").body), `{"findings":[],"restarts":[]}`+"\n")
	c.register("p", bootOn("a"))
	same(t, "one side", c.findings(), "model_cannot_serve[p]")
	d := newDecoder(1)
	c.register("d", d)
	same(t, "a pair", c.findings(), "")
	for range 45 {
		c.register("p", bootOn("a"))
	}
	same(t, "restarts beyond the history", decoded[engine.Findings](c.get("findings")).Restarts[0].Times, 45)
	c.release(d, "crashed")
	same(t, "the last decode crashes", c.findings(), "model_cannot_serve[d p] engine_down[d] crash_loop[p]")

	c.in("other").register("p", bootOn("a"))
	testkit.Eventually(t, "the metric has both namespaces' findings", func() bool {
		text := string(c.get("/metrics").body)
		return strings.Contains(text, `kvregistry_findings{code="model_cannot_serve",severity="critical"} 2`) &&
			strings.Contains(text, `kvregistry_findings{code="crash_loop",severity="warning"} 1`) &&
			strings.Contains(text, `kvregistry_findings{code="unpaired",severity="warning"} 0`)
	})
	same(t, "the other namespace's count",
		decoded[engine.Namespaces](c.get("/v1/namespaces?findings=true")).Namespaces[1].Findings[engine.SeverityCritical], 1)
}

func TestFindingsByNamespaceAndModelAreMetricsForTheirOwnTokens(t *testing.T) {
	g := newGuarded(t)
	crashed := bootOn("a")
	crashed.Model.Name = `a "model"`
	g.admin.register("p", crashed)
	g.admin.release(crashed, "crashed")
	g.tenant.in("other").register("p", bootOn("a"))
	const (
		ours   = `kvregistry_namespace_findings{code="engine_down",model="a \"model\"",namespace="default",severity="warning"} 1`
		theirs = `kvregistry_namespace_findings{code="model_cannot_serve",model="org/model",namespace="other",severity="critical"} 1`
	)
	has := func(c caller, path string) string {
		text := string(c.get(path).is(http.StatusOK).body)
		return fmt.Sprint(strings.Contains(text, ours), strings.Contains(text, theirs))
	}
	testkit.Eventually(t, "an admin has both", func() bool { return has(g.admin, "/v1/metrics") == "true true" })
	same(t, "a router token", has(g.router, "/v1/metrics"), "true false")
	same(t, "one namespace", has(g.admin, "/v1/metrics?namespace=other"), "false true")
	same(t, "the open metrics", has(g.nobody, "/metrics"), "false false")
	g.router.get("/v1/metrics?namespace=other").refused(http.StatusForbidden, engine.CodeForbidden)
	g.nobody.get("/v1/metrics").refused(http.StatusUnauthorized, engine.CodeUnauthenticated)
}

func TestResolveGivesEachNamespacesBestMatch(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	old, boot := bootOn("192.0.2.2"), bootOn("192.0.2.2")
	c.register("near", bootOn("192.0.2.20"))
	c.register("p", old)
	c.register("p", boot)
	c.in("other").register("p-too", bootOn("2001:db8::1"))
	for text, want := range map[string]string{
		"p": "p name, p-too part_of_name", "192.0.2.2": "p host", "(tcp://192.0.2.2:5600),": "p address",
		"[2001:DB8::1]:5600":         "p-too address",
		strings.ToUpper(boot.BootID): "p boot_id", boot.BootID[:8]: "p boot_id", "id-" + boot.BootID: "p engine_id",
		old.BootID: "p earlier_boot", "id-" + old.BootID: "p earlier_boot", "192.0.2.2:1": "", "...": "", "\xff": "",
	} {
		var got []string
		for _, m := range decoded[engine.Matches](c.get("/v1/resolve?q=" + url.QueryEscape(text))).Matches {
			got = append(got, m.Name+" "+m.By)
		}
		same(t, text, strings.Join(got, ", "), want)
	}
	same(t, "one namespace", len(decoded[engine.Matches](c.get("/v1/resolve?q=p&namespace=other")).Matches), 1)
	c.get("/v1/resolve").refused(http.StatusBadRequest, engine.CodeInvalid, "q is")
}

func TestADrainChangesOnlyWhatItsCallerSaw(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	c.register("p", newBoot(1, 1))
	set := func(method string, req engine.DrainRequest) answer { return c.do(method, "engines/p/drain", req) }
	seen := decoded[engine.Summary](set(http.MethodPut, engine.DrainRequest{
		Reason: strings.Repeat("א", engine.MaxReason), Replaces: engine.NoDrain,
	})).Drain.At
	set(http.MethodPut, engine.DrainRequest{Reason: strings.Repeat("a", engine.MaxReason+1)}).
		refused(http.StatusBadRequest, engine.CodeInvalid, "513 characters")
	set(http.MethodPut, engine.DrainRequest{Replaces: engine.NoDrain}).
		refused(http.StatusConflict, engine.CodeVersionChanged, "another drain")
	set(http.MethodPut, engine.DrainRequest{Replaces: "yesterday"}).refused(http.StatusBadRequest, engine.CodeInvalid, "replaces")
	lift := engine.DrainRequest{Replaces: seen.Format(time.RFC3339Nano)}
	set(http.MethodDelete, lift).is(http.StatusOK)
	set(http.MethodPut, lift).refused(http.StatusConflict, engine.CodeVersionChanged, "lifted")
}

func TestADrainOrAnUndrainWhoseReplyWasLostCanBeRepeated(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	c.register("p", newBoot(1, 1))
	req := engine.DrainRequest{Reason: "repair", Replaces: engine.NoDrain}
	first := decoded[engine.Summary](c.do(http.MethodPut, "engines/p/drain", req)).Drain
	same(t, "the drain", *decoded[engine.Summary](c.do(http.MethodPut, "engines/p/drain", req)).Drain, *first)
	for range 2 {
		c.do(http.MethodDelete, "engines/p/drain", engine.DrainRequest{Replaces: first.At.Format(time.RFC3339Nano)}).is(http.StatusOK)
	}
	same(t, "the events", story(c.events("").Events), "p started; p drained repair; p undrained")
}

func TestARolloutKeepsItsDirectionAndItsTotal(t *testing.T) {
	c := newCaller(t, registrytest.Options{})
	start := func(name, revision string, loading bool) engine.Registration {
		time.Sleep(2 * time.Millisecond) // Starts are told apart to the millisecond.
		r := newBoot(1, 1)
		r.Model.Revision, r.KV.EngineVersion = revision, "1"
		if loading {
			r.Provisional, r.Workers, r.KV.EngineVersion = true, nil, ""
		}
		c.register(name, r)
		return r
	}
	want := func(what, progress string) {
		t.Helper()
		var got string
		for _, r := range decoded[engine.Findings](c.get("findings")).Rollouts {
			got += fmt.Sprintf("%d of %d run %s, %d ready", r.Updated, r.Engines, r.Release, r.Ready)
		}
		same(t, what, got, progress)
	}
	for _, name := range []string{"e0", "e1", "e2"} {
		start(name, "A", false)
	}
	start("e0", "A", true)
	want("a plain restart", "")
	start("e0", "B", true)
	want("the first B loads", "1 of 3 run B, 0 ready")
	start("e0", "B", false)
	start("e1", "B", false)
	start("e2", "A", false)
	want("the last A restarts as A", "2 of 3 run B, version 1, 2 ready")
	start("e1", "A", false)
	want("it is rolled back", "2 of 3 run A, version 1, 2 ready")
	start("e1", "B", false)
	start("e2", "B", true)
	want("the last B loads", "3 of 3 run B, version 1, 2 ready")
	start("e2", "B", false)
	want("it is done", "")

	c = c.in("pods")
	first, second := start("a-1", "A", false), start("a-2", "A", false)
	start("b-1", "B", false)
	c.release(first, "stopped")
	c.release(second, "crashed")
	third := start("a-3", "A", false)
	want("a pod of A is replaced by another", "1 of 2 run B, version 1, 1 ready")
	c.release(third, "stopped")
	start("b-2", "B", true)
	want("the last pod of B loads", "2 of 2 run B, version 1, 1 ready")
}
