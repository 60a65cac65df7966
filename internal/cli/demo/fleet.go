package demo

import (
	"context"
	"fmt"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// fleet has a healthy group, a revision that is rolled out on one side only, and
// a group with an engine that lacks a rank.
func fleet() []standIn {
	deepseek := func(name string, role engine.Role, host, absent int) standIn {
		return standIn{
			name: name, role: role, connector: engine.SGLang, parallel: engine.Parallel{DP: 2, TP: 4}, host: host, ttl: 5, absent: absent,
			model: engine.Model{Name: "deepseek-ai/DeepSeek-V3", Layers: 61, KVHeads: 1, MLA: new(true)},
		}
	}
	return []standIn{
		nixl("prefill-0", engine.Prefill, qwen("b968826"), 2, 10),
		nixl("prefill-1", engine.Prefill, qwen("b968826"), 2, 11),
		nixl("decode-0", engine.Decode, qwen("b968826"), 4, 20),
		nixl("decode-1", engine.Decode, qwen("b968826"), 4, 21),
		nixl("prefill-canary", engine.Prefill, qwen("47719a2"), 2, 12),
		deepseek("ds-prefill-0", engine.Prefill, 30, 0),
		deepseek("ds-decode-0", engine.Decode, 40, 0),
		deepseek("ds-decode-1", engine.Decode, 41, 1),
	}
}

// runFleet changes the fleet every few seconds until ctx ends.
func (s *runner) runFleet(ctx context.Context, server *process) error {
	engines := fleet()
	startMissing := func() error {
		for _, e := range engines {
			if p := s.engines[e.name]; p == nil || !p.running() {
				if _, err := s.boot(e); err != nil {
					return err
				}
			}
		}
		return nil
	}
	if err := startMissing(); err != nil {
		return err
	}
	s.printLine("\nA fleet of %d stand-ins now keeps changing. Press Ctrl-C to end it.", len(engines))
	s.printLine("  Dashboard: %s/", s.url)
	s.printLine("  export KVREGISTRY_SERVER=%s", s.url)
	s.printLine("  kvregistry ls")
	s.printLine("  kvregistry describe ds-decode-1")
	s.printLine("  kvregistry explain prefill-canary decode-0\n")

	steps := []struct {
		what string
		do   func() error
	}{
		{"prefill-1 restarts", func() error { _, err := s.boot(engines[1]); return err }},
		{"decode-1 is drained", func() error {
			_, err := s.client.Drain(ctx, "decode-1", engine.DrainRequest{Reason: "driver upgrade"})
			return err
		}},
		{"decode-1 is killed", func() error { s.kill("decode-1"); return nil }},
		{"prefill-1 restarts", func() error { _, err := s.boot(engines[1]); return err }},
		{"engines that are down start again", startMissing},
	}
	for i := 0; ; i++ {
		select {
		case <-ctx.Done():
			return nil
		case <-server.exited:
			return fmt.Errorf("the registry has exited:%s", server.stderrTail)
		case <-time.After(5 * time.Second):
		}
		step := steps[i%len(steps)]
		s.printLine("%s  %s", time.Now().Format(time.TimeOnly), step.what)
		if err := step.do(); err != nil && ctx.Err() == nil { // The user may have evicted the engine.
			s.printLine("          but: %v", err)
		}
	}
}
