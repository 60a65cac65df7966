package kubernetes_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func (r *rig) environment() []string {
	const config = `{current-context: c, contexts: [{name: c, context: {cluster: c, namespace: llm}}], clusters: [{name: c, cluster: {server: %q}}]}`
	file := testkit.WriteFile(r.t, r.t.TempDir(), "config", fmt.Sprintf(config, r.URL))
	return []string{"KVREGISTRY_SERVER=" + r.registry.URL, "KUBECONFIG=" + file}
}

func (r *rig) run(env []string, args string) *testkit.Child {
	return testkit.Run(r.t, env, append([]string{registrytest.Binary(r.t), "feed"}, strings.Fields(args)...)...)
}

func TestADeletionAndACordonWaitForNoInterval(t *testing.T) {
	r := newRig(t)
	for _, step := range []struct {
		pod    string
		change func()
	}{
		{"pA1", func() { r.edit("pa1", func(p *pod) { p.deleting = true }) }},
		{"pA2", func() { r.cordon("pa2", true) }},
	} {
		r.start(step.pod)
		p := r.run(r.environment(), "kubernetes --on-expiry remove --follow-cordons --interval 1h")
		testkit.Eventually(t, step.pod+" serves", func() bool { return r.serving() != "" })
		time.Sleep(500 * time.Millisecond) // The feed looks again soon after a change of its own.
		step.change()
		testkit.Eventually(t, step.pod+" has left", func() bool { return r.serving() == "" })
		p.Terminate()
	}
}

func TestTheCommandUsesKubectlsClusterAndNamesMistakes(t *testing.T) {
	r := newRig(t)
	env := r.environment()
	for args, want := range map[string]string{
		"kubernetes LLM": "want a name", "kubernetes llm,": "want a name", "kubernetes a b": "with commas",
		"kubernetes --role prefill": "labels both sides", "smg " + r.URL + " --follow-cordons": "only for feed kubernetes",
	} {
		if p := r.run(env, args); p.Wait() != 2 || !strings.Contains(p.Output(), want) {
			t.Errorf("%s: got %q, want %q", args, p.Output(), want)
		}
	}
	if p := r.run(env[:1], "kubernetes"); p.Wait() != 2 || !strings.Contains(p.Output(), "set KUBECONFIG") {
		t.Errorf("without a cluster: %q", p.Output())
	}
	r.start("pA")
	r.register("dA", r.create("other", "da"))
	for _, step := range [][2]string{{"", "pa"}, {"llm,other", "da pa"}} {
		p := r.run(env, "kubernetes --on-expiry remove "+step[0])
		testkit.Eventually(t, "the serving pods are "+step[1], func() bool { return r.serving() == step[1] })
		if p.Terminate() != 0 || r.serving() != step[1] {
			t.Errorf("after the exit, %q serve: %s", r.serving(), p.Output())
		}
	}
}
