//go:build deploy

// These check what the charts render. test/kubernetes runs it.

package deploy

import (
	"encoding/json"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"sigs.k8s.io/yaml"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/token"
)

const (
	oldestKubernetes = "1.30.0"

	registryChart = "kubernetes/kvregistry --set image=registry"
	everything    = registryChart + " --set namespaces={llm,no},tokensSecret=tokens,feed.followCordons=true,storage.className=fast" +
		" --set etcd.endpoints={a:2379,b:2379},etcd.caSecret=ca,etcd.clientSecret=client,etcd.loginSecret=login" +
		" --set serviceAccounts[0].name=ops/*,serviceAccounts[0].role=admin,networkPolicy.from[0].ipBlock.cidr=192.0.2.0/24" +
		" --set registry.pod.nodeSelector.pool=cpu,monitoring.enabled=true,monitoring.tokenSecret=prometheus" +
		" --set-file monitoring.rules=prometheus/alerts.yaml,monitoring.dashboard=grafana/kvregistry.json"
	stackChart = "kubernetes/stack --set image=engine -f kubernetes/examples/"
	sglang     = stackChart + "sglang.yaml"
	llmd       = stackChart + "llm-d.yaml --set-file router.files.envoy=llm-d/envoy.yaml" +
		" --set router.containers.epp.image=epp,router.containers.envoy.image=envoy,decode.sidecars.pd-sidecar.image=sidecar"
)

var installs = map[string]string{
	"the default": registryChart, "everything": everything, "no feed": registryChart + " --set feed.enabled=false",
	"sglang": sglang, "vllm": stackChart + "vllm.yaml", "llm-d": llmd, "leaderworkerset": sglang + " -f kubernetes/examples/leaderworkerset.yaml",
}

type manifest struct {
	metav1.TypeMeta
	Metadata metav1.ObjectMeta
	Spec     json.RawMessage
	Data     map[string]string
	text     string
}

// pod returns nil for an object that makes none.
func (m *manifest) pod(t *testing.T) *corev1.PodTemplateSpec {
	var spec struct {
		Template             *corev1.PodTemplateSpec
		LeaderWorkerTemplate struct{ WorkerTemplate *corev1.PodTemplateSpec }
	}
	if m.Spec != nil {
		testkit.Check(t, json.Unmarshal(m.Spec, &spec))
	}
	if spec.Template != nil {
		return spec.Template
	}
	return spec.LeaderWorkerTemplate.WorkerTemplate
}

func helm(t *testing.T, command, args string) (string, error) {
	cmd := exec.CommandContext(t.Context(), "helm", strings.Fields(command+" "+args+" -n kvregistry --kube-version "+oldestKubernetes)...)
	cmd.Env = []string{"HOME=" + t.TempDir()} // With no cluster's address.
	out, err := cmd.CombinedOutput()
	return string(out), err
}

func render(t *testing.T, args string) (all []manifest) {
	text, err := helm(t, "template kvregistry", args)
	if err != nil {
		t.Fatal(text)
	}
	for _, document := range strings.Split(text, "---\n# Source")[1:] {
		m := manifest{text: "#" + document}
		testkit.Check(t, yaml.Unmarshal([]byte(m.text), &m))
		all = append(all, m)
	}
	return all
}

func find(t *testing.T, all []manifest, kind, name string) *manifest {
	i := slices.IndexFunc(all, func(m manifest) bool { return m.Kind == kind && m.Metadata.Name == name })
	if i < 0 {
		t.Fatalf("there is no %s %s", kind, name)
	}
	return &all[i]
}

func TestTheChartsPassLintAndKubernetesSchemas(t *testing.T) {
	for name, args := range installs {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if out, err := helm(t, "lint --strict", args); err != nil {
				t.Error(out)
			}
			var documents []string
			for _, m := range render(t, args) {
				// The validator has no schemas of custom resources.
				if !strings.Contains(m.APIVersion, "coreos.com") && m.Kind != "LeaderWorkerSet" {
					documents = append(documents, m.text)
				}
			}
			file := testkit.WriteFile(t, t.TempDir(), "all.yaml", strings.Join(documents, "---\n"))
			if out, err := exec.Command(".venv/bin/kubernetes-validate", "--strict", "--kubernetes-version", "1.33", file).CombinedOutput(); err != nil {
				t.Errorf("%v: %s", err, out)
			}
		})
	}
}

func TestEverySelectorOfTheChartSelectsItsPods(t *testing.T) {
	t.Parallel()
	all := render(t, everything)
	for _, kind := range []string{"Service", "PodDisruptionBudget", "NetworkPolicy", "ServiceMonitor", "PodMonitor"} {
		for _, m := range all {
			if m.Kind != kind {
				continue
			}
			var spec struct{ Selector, PodSelector map[string]any }
			testkit.Check(t, json.Unmarshal(m.Spec, &spec))
			wanted := labels.Set{}
			for _, selector := range []map[string]any{spec.Selector, spec.PodSelector} {
				if inner, ok := selector["matchLabels"].(map[string]any); ok {
					selector = inner
				}
				for key, value := range selector {
					wanted[key] = value.(string)
				}
			}
			var got []string
			for _, target := range all {
				if pod := target.pod(t); pod != nil && wanted.AsSelector().Matches(labels.Set(pod.Labels)) {
					got = append(got, target.Metadata.Name)
				}
			}
			want := m.Metadata.Name
			if kind == "PodMonitor" {
				want = "kvregistry-feed"
			}
			if !slices.Equal(slices.Compact(got), []string{want}) {
				t.Errorf("the %s %s selects %v", kind, m.Metadata.Name, got)
			}
		}
		find(t, all, kind, "kvregistry")
	}
}

func TestEachNamespaceGetsTLSAndOnlyTheRegistrysNamespaceOfItsName(t *testing.T) {
	t.Parallel()
	all := render(t, everything)
	accounts, err := token.ParseAccounts([]byte(find(t, all, "ConfigMap", "kvregistry-service-accounts").Data["service-accounts.yaml"]))
	testkit.Check(t, err)
	var namespaces []string
	for _, m := range all {
		if m.Metadata.Name != "kvregistry-client" {
			continue
		}
		namespaces = append(namespaces, m.Metadata.Namespace)
		grant := accounts.Find(m.Metadata.Namespace + "/kvregistry-engine")
		hasTLS := strings.HasPrefix(m.Data["KVREGISTRY_SERVER"], "https://")
		if grant == nil || !slices.Equal(grant.Namespaces, []string{m.Data["KVREGISTRY_NAMESPACE"]}) || !hasTLS {
			t.Errorf("the engines of %s have %+v and %v", m.Metadata.Namespace, grant, m.Data)
		}
	}
	if !slices.Equal(namespaces, []string{"llm", "no"}) || accounts.Find("kvregistry/kvregistry-engine") != nil || accounts.Find("ops/anyone") == nil {
		t.Errorf("the namespaces are %v, and the accounts %v", namespaces, accounts)
	}
}

func TestEveryFlagOfTheRegistryExistsAndEveryFileIsMounted(t *testing.T) {
	t.Parallel()
	all := render(t, everything)
	pod, help := find(t, all, "Deployment", "kvregistry").pod(t).Spec, testkit.Run(t, nil, registrytest.Binary(t), "serve", "--help")
	help.Wait()
	mounted := []string{"service-accounts.yaml"}
	for _, source := range pod.Volumes[len(pod.Volumes)-1].Projected.Sources[1:] {
		for _, item := range source.Secret.Items {
			mounted = append(mounted, item.Path)
		}
	}
	for _, arg := range pod.Containers[0].Args[1:] {
		flag, value, _ := strings.Cut(arg, "=")
		file, isFile := strings.CutPrefix(value, "/etc/kvregistry/")
		if !strings.Contains(help.Output(), flag+" ") || isFile && !slices.Contains(mounted, file) {
			t.Errorf("the registry gets %s, and the files %v", arg, mounted)
		}
	}
}

func TestAnEnginePodsGracePeriodCoversTheDrainAndTheEnginesOwnStop(t *testing.T) {
	t.Parallel()
	help := testkit.Run(t, nil, registrytest.Binary(t), "agent", "--help")
	help.Wait()
	timeout, err := time.ParseDuration(regexp.MustCompile(`--drain-timeout .*\(default (\w+)\)`).FindStringSubmatch(help.Output())[1])
	testkit.Check(t, err)
	all := render(t, sglang)
	grace := *find(t, all, "StatefulSet", "kvregistry-decode").pod(t).Spec.TerminationGracePeriodSeconds
	if left := time.Duration(grace)*time.Second - timeout; left < time.Minute {
		t.Errorf("after the drain, the pod leaves its engine %s to stop", left)
	}
}

func TestARevisionStaysText(t *testing.T) {
	t.Parallel()
	for _, revision := range []string{"0123456", "1e10", "no"} {
		all := render(t, sglang+" --set-string revision="+revision)
		env := find(t, all, "StatefulSet", "kvregistry-decode").pod(t).Spec.Containers[0].Env
		if !slices.Contains(env, corev1.EnvVar{Name: "REVISION", Value: revision}) {
			t.Errorf("%s became %v", revision, env)
		}
	}
}

func TestTheChartsNameAMistakeInTheirValues(t *testing.T) {
	t.Parallel()
	for _, c := range [][2]string{
		{"kubernetes/kvregistry", "set image"},
		{registryChart + " --set namespace=llm", "'namespace' not allowed"},
		{registryChart + " --set namespaces={LLM}", "'LLM' does not match"},
		{registryChart + " --set tls.secret=own", "go together"},
		{registryChart + " --set tls.secret=own,tls.ca=ca.crt", "the text of a PEM certificate"},
		{registryChart + " --set feed.argsIn.llm={--pairing=label}", "not in namespaces"},
		{registryChart + " --set namespaces={llm},serviceAccounts[0].name=llm/kvregistry-engine,serviceAccounts[0].role=worker", "already has a rule"},
		{registryChart + " --set monitoring.enabled=true,monitoring.rules=alerts.yaml", "--set-file monitoring.rules"},
		{"kubernetes/stack --set image=engine", "deploy/kubernetes/examples"},
		{sglang + " --set image=", "set the image"},
		{sglang + " --set revision=1234567", "want string"},
		{llmd + " --set router.containers.epp.image=", "the container epp"},
	} {
		if out, err := helm(t, "template kvregistry", c[0]); err == nil || !strings.Contains(out, c[1]) {
			t.Errorf("%s: got %.300q, want %q", c[0], out, c[1])
		}
	}
}
