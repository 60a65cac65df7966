//go:build deploy

package deploy

import (
	"cmp"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/plan"
)

type manifest struct {
	Kind     string
	Metadata struct{ Name string }
	Spec     struct {
		Selector map[string]any
		Ports    []struct{ Port int }
		Template struct {
			Metadata struct{ Labels map[string]any }
			Spec     struct {
				EnableServiceLinks *bool `yaml:"enableServiceLinks"`
				GraceSeconds       int   `yaml:"terminationGracePeriodSeconds"`
				Containers         []container
			}
		}
	}
}

type container struct {
	Command, Args []string
	Env           []struct {
		Name, Value string
		ValueFrom   struct {
			FieldRef struct {
				FieldPath string `yaml:"fieldPath"`
			} `yaml:"fieldRef"`
		} `yaml:"valueFrom"`
	}
	Readiness *probe `yaml:"readinessProbe"`
	Liveness  *probe `yaml:"livenessProbe"`
}

type probe struct {
	HTTPGet struct{ Path string } `yaml:"httpGet"`
}

// readManifests returns a file's objects by kind, after replacing pairs of texts in it.
func readManifests(t *testing.T, path string, replacements ...string) map[string]*manifest {
	all := map[string]*manifest{}
	for dec := yaml.NewDecoder(strings.NewReader(localize(t, testkit.ReadFile(t, path), replacements...))); ; {
		var m manifest
		if err := dec.Decode(&m); errors.Is(err, io.EOF) {
			return all
		} else if err != nil {
			t.Fatal(err)
		}
		all[m.Kind] = &m
	}
}

// runPod stands in for a kubelet. It takes the values of fields from known.
func runPod(t *testing.T, m *manifest, url string, env []string, known map[string]string) *testkit.Child {
	c, values := m.Spec.Template.Spec.Containers[0], map[string]string{}
	for _, e := range c.Env {
		values[e.Name] = cmp.Or(e.Value, known[e.ValueFrom.FieldRef.FieldPath])
		env = append(env, e.Name+"="+values[e.Name])
	}
	args := c.Args
	if len(c.Command) > 0 {
		args = c.Command[1:]
	}
	command := []string{registrytest.Binary(t)}
	for _, arg := range args {
		command = append(command, regexp.MustCompile(`\$\(\w+\)`).ReplaceAllStringFunc(arg, func(ref string) string {
			value := values[strings.Trim(ref, "$()")]
			if value == "" {
				t.Fatalf("%s has no value", ref)
			}
			return value
		}))
	}
	p := testkit.Run(t, env, command...)
	for _, probe := range []*probe{c.Readiness, c.Liveness} {
		if probe != nil {
			awaitOK(t, url+probe.HTTPGet.Path)
		}
	}
	return p
}

func TestManifestsAgreeWithEachOther(t *testing.T) {
	t.Parallel()
	registry, engines := readManifests(t, "kubernetes/registry.yaml"), readManifests(t, "kubernetes/engine.yaml")
	deployment, service := registry["Deployment"], registry["Service"]
	labels := deployment.Spec.Template.Metadata.Labels
	if !maps.Equal(service.Spec.Selector, labels) {
		t.Error("the Service does not select the replicas")
	}
	for selecting, selected := range map[*manifest]*manifest{deployment: deployment, registry["PodDisruptionBudget"]: deployment, engines["StatefulSet"]: engines["StatefulSet"]} {
		if !maps.Equal(selecting.Spec.Selector["matchLabels"].(map[string]any), selected.Spec.Template.Metadata.Labels) {
			t.Errorf("the %s does not select its pods", selecting.Kind)
		}
		if links := selected.Spec.Template.Spec.EnableServiceLinks; links == nil || *links {
			t.Errorf("the %s would get KVREGISTRY_PORT", selected.Kind)
		}
	}
	if url := "http://" + service.Metadata.Name + ":" + strconv.Itoa(service.Spec.Ports[0].Port); !strings.Contains(testkit.ReadFile(t, "kubernetes/engine.yaml"), url) {
		t.Errorf("the engines do not call %s", url)
	}
}

func TestGracePeriodsCoverTheDrainAndTheEnginesOwnStop(t *testing.T) {
	t.Parallel()
	help := testkit.Run(t, nil, registrytest.Binary(t), "agent", "--help")
	help.Wait()
	timeout, err := time.ParseDuration(regexp.MustCompile(`--drain-timeout .*\(default (\w+)\)`).FindStringSubmatch(help.Output())[1])
	testkit.Check(t, err)
	pod := readManifests(t, "kubernetes/engine.yaml")["StatefulSet"].Spec.Template.Spec.GraceSeconds
	if left := time.Duration(pod)*time.Second - timeout; left < time.Minute {
		t.Errorf("after the drain, the pod leaves its engine %s to stop", left)
	}
}

func TestPodsCommandLinesMakeAWorkingFleet(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	store, listen := systemEtcd(t), testkit.FreeAddress(t)
	secret := workerToken(t, dir)
	registry := readManifests(t, "kubernetes/registry.yaml", "--listen=:7600", "--listen="+listen, "/etc/kvregistry", dir,
		"etcd-0.etcd:2379,etcd-1.etcd:2379,etcd-2.etcd:2379", store)
	replica := runPod(t, registry["Deployment"], "http://"+listen, nil, nil)
	fleet := connect(t, "http://"+listen, secret)
	mounted := t.TempDir()
	testkit.Check(t, os.WriteFile(filepath.Join(mounted, "token"), []byte(secret), 0o600))

	for _, role := range []engine.Role{engine.Prefill, engine.Decode} {
		o, name := enginetest.NewOptions(t, role, engine.SGLang), string(role)+"-0"
		o.Recorded = map[string]any{"host": "0.0.0.0"}
		health := testkit.FreeAddress(t)
		engines := readManifests(t, "kubernetes/engine.yaml", "prefill", string(role), "kvregistry:7600", listen,
			"/etc/kvregistry", mounted, "=:7602", "="+health,
			"30000", strconv.Itoa(o.Port), "8998", strconv.Itoa(cmp.Or(o.BootstrapPort, testkit.FreePort(t))))
		pod := runPod(t, engines["StatefulSet"], "http://"+health, standInEnv(t, o), map[string]string{
			"metadata.name": name, "status.podIP": "127.0.0.1", "spec.nodeName": "node-7",
		})
		s := fleet.Await(name, engine.Ready)
		if s.Role != role || s.Endpoint != o.URL() || s.KV.BlockSize != 32 || s.Labels["node"] != "node-7" || s.Nodes[0].Name != "node-7" {
			t.Errorf("registered as %+v", s)
		}
		pod.Await("sglang.launch_server .* --enable-metrics")
		if role == engine.Decode {
			if _, _, err := fleet.Transfer(t.Context(), "prefill-0", name, plan.TransferOptions{}); err != nil {
				t.Error(err)
			}
			if code := pod.Terminate(); code != 0 || fleet.Await(name, engine.Down).Reason != engine.ReasonStopped {
				t.Errorf("the pod did not stop cleanly: exit code %d", code)
			}
		}
	}
	if code := replica.Terminate(); code != 0 {
		t.Errorf("the replica exited with %d", code)
	}
}
