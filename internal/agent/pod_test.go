package agent_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/podref"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

func newPod(name string) (pod podref.Ref, flags []string) {
	pod = podref.Ref{Namespace: "llm", Name: name, UID: uuid.NewString()}
	return pod, []string{"--pod", pod.String(), "--pod-uid", pod.UID}
}

func inPod(pod podref.Ref) func(*engine.Summary) bool {
	return func(s *engine.Summary) bool { return podref.Of(s.Labels) == pod }
}

func TestAnEngineNamesItsPodFromItsStartAndAfterItIsSuperseded(t *testing.T) {
	fleet, _ := newFleet(t)
	pod, flags := newPod("prefill-0")
	e, _ := startLoading(t, fleet, engine.Prefill, append(flags, "--label", "zone=a", "--ttl", "2s")...)
	fleet.Await("e0", engine.Incomplete, inPod(pod))
	e.Unhealthy.Store(false)
	first := fleet.Await("e0", engine.Ready, inPod(pod))
	if first.Labels["zone"] != "a" {
		t.Errorf("the labels are %v", first.Labels)
	}
	fleet.Agent("e0", decoder(), []string{"sleep", "600"})
	fleet.Await("e0.superseded-"+first.BootID[:8], engine.Incomplete, inPod(pod))
}

func TestTheNodesOfAnEngineNameOnlyThePodOfNodeZero(t *testing.T) {
	fleet, _ := newFleet(t)
	shared := []string{"--boot-id", uuid.NewString()}
	leader, leaders := newPod("prefill-0")
	_, workers := newPod("prefill-0-1")
	e, _ := startLoading(t, fleet, engine.Prefill, slices.Concat(shared, leaders)...)
	fleet.Agent("e0", slices.Concat(shared, workers), sglangCommand(t, e, "--nnodes", "2", "--node-rank", "1"))
	fleet.Await("e0", engine.Incomplete, hasNodes(2))
	e.Unhealthy.Store(false)
	fleet.Await("e0", engine.Ready, hasNodes(2), inPod(leader))
}

func TestNodesThatListTheirRanksShareTheSpecWithNodeZerosPod(t *testing.T) {
	fleet, _ := newFleet(t)
	shared := []string{"--boot-id", uuid.NewString(), "--role", "prefill", "--model", "m", "--tp", "2"}
	start := func(rank string) podref.Ref {
		pod, flags := newPod("prefill-0-" + rank)
		file := testkit.WriteFile(t, t.TempDir(), "spec.yaml", "workers: [{rank: {tp: "+rank+"}, host: 127.0.0.1, ports: {kv: 560"+rank+"}}]")
		fleet.Agent("e0", slices.Concat(shared, flags, []string{"--node-rank", rank, "-f", file}), []string{"sleep", "600"}).Await(`"registered"`)
		return pod
	}
	start("1")
	fleet.Await("e0", engine.Ready, hasNodes(2), inPod(start("0")))
}

func TestAPodThatCannotBeFoundIsRefusedBeforeTheEngineStarts(t *testing.T) {
	t.Parallel()
	fleet, uid := enginetest.NewFleet(t, "http://"+testkit.FreeAddress(t)), " --pod-uid "+uuid.NewString()
	for flags, want := range map[string]string{
		"--pod prefill-0" + uid:             "want NAMESPACE/NAME",
		"--pod llm/$(POD_NAME)" + uid:       "want NAMESPACE/NAME",
		uid:                                 "want NAMESPACE/NAME",
		"--pod llm/p0":                      "want the pod's metadata.uid",
		"--pod llm/p0 --pod-uid $(POD_UID)": "want the pod's metadata.uid",
	} {
		agent := fleet.Agent("d0", decoder(strings.Fields(flags)...), []string{"echo", "engine-started"})
		if code := agent.Wait(); code != 2 || !strings.Contains(agent.Output(), want) {
			t.Errorf("%s: exit %d and %q, want 2 and %q", flags, code, agent.Output(), want)
		}
	}
}
