package kubernetes_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestTheCommandUsesKubectlsClusterAndNamesMistakes(t *testing.T) {
	r := newRig(t)
	const config = `{current-context: c, contexts: [{name: c, context: {cluster: c, namespace: llm}}], clusters: [{name: c, cluster: {server: %q}}]}`
	env := []string{"KVREGISTRY_SERVER=" + r.registry.URL, "KUBECONFIG=" + testkit.WriteFile(t, t.TempDir(), "config", fmt.Sprintf(config, r.URL))}
	run := func(env []string, args string) *testkit.Child {
		return testkit.Run(t, env, append([]string{registrytest.Binary(t), "feed"}, strings.Fields(args)...)...)
	}
	for args, want := range map[string]string{
		"kubernetes LLM": "want a name", "kubernetes llm,": "want a name", "kubernetes a b": "with commas",
		"kubernetes --role prefill": "labels both sides", "smg " + r.URL + " --follow-cordons": "only for feed kubernetes",
	} {
		if p := run(env, args); p.Wait() != 2 || !strings.Contains(p.Output(), want) {
			t.Errorf("%s: got %q, want %q", args, p.Output(), want)
		}
	}
	if p := run(env[:1], "kubernetes"); p.Wait() != 2 || !strings.Contains(p.Output(), "set KUBECONFIG") {
		t.Errorf("without a cluster: %q", p.Output())
	}
	r.start("pA")
	r.register("dA", r.create("other", "da"))
	for _, step := range [][2]string{{"", "pa"}, {"llm,other", "da pa"}} {
		p := run(env, "kubernetes --on-expiry remove "+step[0])
		testkit.Eventually(t, "the serving pods are "+step[1], func() bool { return r.serving() == step[1] })
		if p.Terminate() != 0 || r.serving() != step[1] {
			t.Errorf("after the exit, %q serve: %s", r.serving(), p.Output())
		}
	}
}
