//go:build kubernetes

package kubernetes

import (
	"net/http"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

const smallStack = "--set prefill.replicas=1,decode.replicas=1"

func (s *site) tokenOf(namespace, account, flags string) *client.Client {
	return s.clientWith(s.sh("kubectl -n " + namespace + " create token " + account + " " + flags))
}

// registerControl registers an engine whose lease nobody renews.
func (s *site) registerControl(c *client.Client, ttl int) error {
	_, err := c.Publish(s.t.Context(), "control", &engine.Registration{
		BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: ttl, Ready: new(false),
		Spec: engine.Spec{Role: engine.Both, Model: engine.Model{Name: "control"}, Workerless: true},
	})
	return err
}

// checkNoLapse waits until a lease that nobody renews has lapsed, by when the engines' shorter ones would have too.
func (s *site) checkNoLapse() {
	s.eventually("the control is registered", func() bool { return s.registerControl(s.admin, 20) == nil })
	s.eventually("the control has expired", func() bool {
		control, _, err := s.admin.Get(s.t.Context(), "control")
		return err == nil && control.State == engine.Down
	})
	for name := range s.engines() {
		now, _, err := s.admin.Get(s.t.Context(), "qwen-"+name)
		testkit.Check(s.t, err)
		if now.State != engine.Ready {
			s.t.Errorf("%s is %s: %s", name, now.State, now.Reason)
		}
	}
	// A lease that had lapsed and was taken again would show only in the log.
	for _, p := range s.kubelet.all() {
		for line := range strings.Lines(p.containers[0].process.Log()) {
			if p.Namespace == "kvregistry" && strings.Contains(line, `"expired"`) && !strings.Contains(line, `"control"`) {
				s.t.Error(line)
			}
		}
	}
}

func TestTheChartUsesTLSAndGivesEachAccountOnlyItsRoleAndNamespace(t *testing.T) {
	s := install(newCluster(t), "")
	if status, reply := testkit.Send(t.Context(), http.MethodGet, "http://127.0.0.1:7600/healthz", nil); status != http.StatusBadRequest {
		t.Errorf("plain HTTP got %d %s", status, reply)
	}
	s.sh("kubectl create namespace other")
	s.sh("helm upgrade kvregistry deploy/kubernetes/kvregistry -n kvregistry --reuse-values --set 'namespaces={llm,other}' --wait")
	if now := s.sh(`kubectl -n other get configmap kvregistry-ca -o 'jsonpath={.data.ca\.crt}'`); now != s.sh("cat ca.crt") {
		t.Error("an upgrade has changed the CA")
	}
	const audience = "--audience kvregistry"
	s.eventually("both feeds report", func() bool { return strings.Count(s.operate("kvregistry feeds -A -o json"), `"kubernetes"`) == 2 })
	for name, c := range map[string]struct {
		client *client.Client
		want   engine.Code
	}{
		"an engine":                  {s.tokenOf("llm", "kvregistry-engine", audience), ""},
		"another namespace's engine": {s.tokenOf("other", "kvregistry-engine", audience), engine.CodeForbidden},
		"the feed":                   {s.tokenOf("llm", "kvregistry-feed", audience), engine.CodeForbidden},
		"an account with no rule":    {s.tokenOf("llm", "default", audience), engine.CodeForbidden},
		"a token for the API server": {s.tokenOf("llm", "kvregistry-engine", ""), engine.CodeUnauthenticated},
	} {
		if err := s.registerControl(c.client, 10); engine.CodeOf(err) != c.want || (err == nil) != (c.want == "") {
			t.Errorf("%s registers with %v, want %q", name, err, c.want)
		}
	}
}

func TestNoEngineRunsInANamespaceThatTheRegistryDoesNotAdmit(t *testing.T) {
	s := install(newCluster(t), "")
	s.sh("kubectl create namespace other; kubectl -n other wait serviceaccount/default --for create")
	elsewhere := strings.Replace(s.manual("examples/sglang.yaml"), "-n llm", "-n other", 1)
	s.refuses(elsewhere, "add it to `namespaces` of the release kvregistry")
	s.sh(strings.Replace(elsewhere, "helm install", "helm template", 1) + " --show-only templates/engines.yaml | kubectl apply -f -")
	s.eventually("the controller says why", func() bool {
		return strings.Contains(s.sh("kubectl -n other get events"), `serviceaccount "kvregistry-engine" not found`)
	})
	if len(s.engines()) > 0 {
		t.Errorf("these run: %v", s.engines())
	}
}

func TestRestrictedPodSecurityAdmitsTheEnginesAndTheFeedMayChangeOnlyItsLabels(t *testing.T) {
	s := install(newCluster(t), "")
	s.installStack("vllm", smallStack)
	s.refuses("kubectl -n llm run plain --image engine", `violates PodSecurity "restricted`)
	s.awaitLabelled("decode-0 prefill-0")

	const feed = "kubectl --as system:serviceaccount:llm:kvregistry-feed -n llm "
	patch := func(body string) string {
		return "echo '" + body + "' | " + "curl -sS --fail-with-body --cacert pki/ca.crt -X PATCH --data @- " +
			`-H "Authorization: Bearer $(kubectl -n llm create token kvregistry-feed)" -H 'Content-Type: application/strategic-merge-patch+json' ` +
			"https://" + gateway + ":" + apiPort + "/api/v1/namespaces/llm/pods/qwen-decode-0?dryRun=All"
	}
	s.sh(patch(`{"metadata": {"labels": {"kvregistry_serving": null, "kvregistry_pool": "other"}}}`))
	s.refuses(patch(`{"metadata": {"uid": "`+uuid.NewString()+`", "labels": {"kvregistry_serving": null}}}`), "uid")
	for _, change := range []string{
		`{"metadata": {"labels": {"new": "label"}}}`, `{"metadata": {"labels": {"app.kubernetes.io/component": null}}}`,
		`{"metadata": {"labels": {"app.kubernetes.io/component": "prefill"}}}`, `{"metadata": {"annotations": {"new": "text"}}}`,
		`{"spec": {"containers": [{"name": "engine", "image": "other"}]}}`,
	} {
		s.refuses(patch(change), "a feed may change only the labels")
	}
	for _, right := range []string{"patch pods -n kvregistry", "delete pods", "patch nodes", "get secrets"} {
		if answer, _ := s.try(feed + "auth can-i " + right); !strings.HasSuffix(answer, "no") {
			t.Errorf("may the feed %s? %s", right, answer)
		}
	}
}

func TestAnOutageOfTheAPIServerStopsNoRenewalAndNoRequest(t *testing.T) {
	s := install(newCluster(t), "")
	s.installStack("vllm", "")
	s.awaitLabelled(allEngines)
	s.awaitServing()
	stop := traffic(t)
	s.apiServer.Kill()

	// The registry restarts meanwhile, and so must verify tokens with the keys that it has saved.
	all := s.kubelet.all()
	registry := all[slices.IndexFunc(all, func(p *pod) bool { return p.Name == "kvregistry-0" })].containers[0]
	signal(childOf(registry.process.PID()), syscall.SIGKILL)
	s.eventually("the registry has started again", func() bool { return registry.starts.Load() == 2 })
	s.checkNoLapse()
	_, err := s.admin.Drain(t.Context(), "qwen-prefill-0", engine.DrainRequest{})
	testkit.Check(t, err)
	sent, failures := stop()
	t.Logf("the outage: %d requests, %d failed", sent, len(failures))
	if len(failures) > 0 {
		t.Error(failures[0])
	}
	testkit.Check(t, s.apiServer.Start())
	s.awaitAPIServer()
	s.awaitLabelled("decode-0 decode-1 prefill-1")
}
