//go:build kubernetes

package kubernetes

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
)

func TestAHungEngineLosesItsLabelAndIsRestarted(t *testing.T) {
	s := install(newCluster(t), "")
	s.installStack("sglang", "--set 'engine.agentArgs={--hung-after=1s}'")
	s.awaitLabelled(allEngines)
	hung := s.engines()["prefill-1"].containers[0]
	signal(childOf(childOf(hung.process.PID())), syscall.SIGSTOP)
	s.awaitLabelled("decode-0 decode-1 prefill-0")
	s.awaitLabelled(allEngines)
	if n := hung.starts.Load(); n != 2 {
		t.Errorf("its container has started %d times", n)
	}
	s.awaitServing()
}

func TestThreeReplicasOnAnEtcdServeWithTheirOwnCertificateThroughARestart(t *testing.T) {
	c := newCluster(t)
	c.sh(c.manual("kvregistry cert"))
	s := install(c, "--set tls.secret=registry-tls --set-file tls.ca=tls/ca.crt --set 'etcd.endpoints={"+c.startEtcd(gateway)+"}'")
	s.installStack("vllm", smallStack)
	s.awaitLabelled("decode-0 prefill-0")
	s.sh("cmp ca.crt tls/ca.crt")
	s.eventually("the budget allows one eviction of three", func() bool {
		return s.sh("kubectl -n kvregistry get pdb kvregistry -o 'jsonpath={.status.disruptionsAllowed} of {.status.currentHealthy}'") == "1 of 3"
	})
	s.sh("kubectl -n kvregistry rollout restart deployment/kvregistry; kubectl -n kvregistry rollout status deployment/kvregistry")
	s.checkNoLapse()
	s.operate("kvregistry drain qwen-decode-0")
	s.awaitLabelled("prefill-0")
}

// groups is enough of a definition for the API server to store them. No controller reads them.
const groups = `---
{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {name: leaderworkersets.leaderworkerset.x-k8s.io},
  spec: {group: leaderworkerset.x-k8s.io, scope: Namespaced, names: {kind: LeaderWorkerSet, plural: leaderworkersets},
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`

// createGroup stands in for the controller, with the names, the label and the variables that it gives the first group.
func (s *site) createGroup(name string) {
	var group struct {
		Size           int
		WorkerTemplate corev1.PodTemplateSpec
	}
	text := s.sh("kubectl -n llm get leaderworkersets " + name + " -o 'jsonpath={.spec.leaderWorkerTemplate}'")
	testkit.Check(s.t, json.Unmarshal([]byte(text), &group))
	for i := range group.Size {
		template := group.WorkerTemplate.DeepCopy()
		p := &corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
		p.Name = strings.TrimSuffix(fmt.Sprint(name, "-0-", i), "-0")
		p.Labels["leaderworkerset.sigs.k8s.io/group-index"], p.Spec.Hostname, p.Spec.Subdomain = "0", p.Name, name
		p.Spec.Containers[0].Env = append([]corev1.EnvVar{
			{Name: "LWS_LEADER_ADDRESS", Value: name + "-0." + name + ".llm"},
			{Name: "LWS_GROUP_SIZE", Value: fmt.Sprint(group.Size)}, {Name: "LWS_WORKER_INDEX", Value: fmt.Sprint(i)},
		}, p.Spec.Containers[0].Env...)
		testkit.Check(s.t, s.core.Post().Namespace("llm").Resource("pods").Body(p).Do(s.t.Context()).Error())
	}
}

func TestAnEngineThatSpansPodsIsLabelledOnItsLeaderAndFollowsAWorkersCordon(t *testing.T) {
	s := install(newCluster(t), "")
	s.sh("echo '" + groups + "' | kubectl create -f -")
	s.eventually("the API server has the new kind", func() bool {
		_, err := s.try("kubectl get leaderworkersets")
		return err == nil
	})
	s.installStack("sglang", "-f deploy/kubernetes/examples/leaderworkerset.yaml")
	s.createGroup("qwen-prefill")
	s.createGroup("qwen-decode")
	s.awaitLabelled("decode-0 prefill-0")
	s.awaitServing()
	s.eventually("all four pods are ready, as a rollout needs", func() bool {
		pods := slices.Collect(maps.Values(s.engines()))
		return len(pods) == 4 && !slices.ContainsFunc(pods, func(p *pod) bool { return !p.isReady() })
	})
	prefill, _, err := s.admin.Get(t.Context(), "qwen-prefill-0")
	testkit.Check(t, err)
	if prefill.State != engine.Ready || len(prefill.Nodes) != 2 || prefill.Parallel.TP != 16 {
		t.Errorf("got %+v", prefill)
	}
	s.sh("kubectl cordon node-of-qwen-prefill-0-1")
	s.awaitLabelled("decode-0")
}
