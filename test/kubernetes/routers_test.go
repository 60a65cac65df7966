//go:build kubernetes

package kubernetes

import (
	"strings"
	"testing"
)

func TestRoutersThatFindPodsByLabelFollowDrainsCordonsAndARollout(t *testing.T) {
	for _, c := range []struct{ name, example, flags string }{
		{"SMG", "sglang", ""},
		{"vllm-router", "vllm", ""},
		{"llm-d", "llm-d", ""},
		{"llm-d with pools side by side", "llm-d", "--set 'feed.argsIn.llm={--pairing=label}'"},
	} {
		t.Run(c.name, func(t *testing.T) {
			s := install(newCluster(t), c.flags)
			s.installStack(c.example, "")
			s.awaitLabelled(allEngines)
			s.awaitServing()
			if reply := s.sh(withoutPortForward(s.manual("curl"))); !strings.Contains(reply, `"text":"decode"`) {
				t.Errorf("the manual's request got %s", reply)
			}
			// Each pod of a side goes in turn, as a router may prefer one.
			for _, name := range []string{"prefill-0", "prefill-1"} {
				s.checkTakenOut(name, "kvregistry drain qwen-"+name, "kvregistry undrain qwen-"+name)
			}
			for _, name := range []string{"decode-0", "decode-1"} {
				s.checkTakenOut(name, "kubectl cordon node-of-qwen-"+name, "kubectl uncordon node-of-qwen-"+name)
			}
			s.checkRollout()
			s.checkWithoutTheFeed()
		})
	}
}

func (s *site) checkTakenOut(name, out, back string) {
	s.operate(out)
	s.awaitLabelled(strings.Join(strings.Fields(strings.Replace(allEngines, name, "", 1)), " "))
	s.awaitServing(name)
	s.operate(back)
	s.awaitLabelled(allEngines)
}

func (s *site) awaitRollout() {
	s.sh("for role in prefill decode; do kubectl -n llm rollout status statefulset/qwen-$role; done")
}

func (s *site) checkRollout() {
	before, stop := s.engines(), traffic(s.t)
	s.sh(s.manual("helm upgrade qwen"))
	s.awaitRollout()
	s.awaitLabelled(allEngines)
	sent, failures := stop()
	s.awaitServing()
	for name, p := range s.engines() {
		if p == before[name] {
			s.t.Errorf("%s was not replaced", name)
		}
	}
	s.t.Logf("the rollout: %d requests, %d failed, %d wrong pairs", sent, len(failures), s.wrongPairs())
	for _, err := range failures[:min(len(failures), 3)] {
		s.t.Log("failed:", err)
	}
	if s.wrongPairs() > 0 || sent == len(failures) {
		s.t.Error("want requests that are served, and no wrong pair")
	}
}

// checkWithoutTheFeed also shows that this router would make wrong pairs, and that the test would see them.
func (s *site) checkWithoutTheFeed() {
	s.sh(`kubectl -n llm scale deployment/kvregistry-feed --replicas 0
		kubectl -n llm wait pod -l app.kubernetes.io/component=feed --for delete`)
	if err := s.round(); err != nil || s.labelled() != allEngines {
		s.t.Errorf("without the feed, %q are labelled, and a request got %v", s.labelled(), err)
	}
	s.sh(`kubectl -n llm patch statefulset/qwen-decode -p '{"spec": {"updateStrategy": {"rollingUpdate": {"partition": 1}}}}'
		kubectl -n llm set env statefulset/qwen-decode -c engine REVISION=other`)
	s.awaitLabelled("decode-0 prefill-0 prefill-1")
	s.awaitRollout()
	pool := s.engines()["decode-0"].now().Labels["kvregistry_pool"]
	s.sh("kubectl -n llm label pod qwen-decode-1 kvregistry_serving=true kvregistry_pool=" + pool)
	s.sh("kubectl -n llm label pod qwen-decode-0 kvregistry_serving-")
	s.eventually("the router makes a wrong pair", func() bool {
		_ = s.round()
		return s.wrongPairs() > 0
	})
	s.sh("kubectl -n llm scale deployment/kvregistry-feed --replicas 1")
	s.awaitLabelled("decode-0 prefill-0 prefill-1")
}
