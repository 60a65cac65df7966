package agent

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// wanted is the registration that the registry should have now, without its ids.
// The first one that is not provisional fixes the boot's spec.
func (s *server) wanted() engine.Registration {
	now, problem := s.draft(s.accounts())
	var body engine.Registration
	if problem == nil || s.boot.fixed != nil {
		body, problem = s.specAndRanks(&now)
	}
	if problem != nil && s.plugin != nil && s.NodeRank == 0 {
		s.giveUpOnPlugin("the agent has registered the engine as stock, as it cannot register what the plug-in reports: " + problem.Error())
		s.agent.wake()
	}
	if problem != nil && s.boot.fixed == nil {
		body, _ = s.registration(engine.Spec{Endpoint: s.Spec.Endpoint, Labels: s.Spec.Labels}, nil, true) // Prepare has checked these.
	}
	s.agent.log.change(s.inLog("publishing no ranks"), "", problem)
	body.Node, body.Warnings = s.nodeWith(now.sideChannels), s.warningsOf(&now, &body, problem)
	body.Unreachable = s.agent.socket.Unreachable(s.Name)
	s.downLink = s.agent.fabric.downLink(s.Config, s.rankHosts(&now))
	reason, ready := s.readiness()
	body.TTLSeconds, body.Ready, body.UnreadyReason, body.WatchesWork = s.TTLSeconds, &ready, reason, s.watchesWork()
	return body
}

func (s *server) accounts() accounts {
	l := &s.boot.learned
	return accounts{plugin: s.plugin, engine: l.engine, reading: l.reading, weights: s.agent.weights.digest.Load()}
}

// specAndRanks has no ranks if they disagree with the spec, so that the engine is incomplete rather than wrong.
func (s *server) specAndRanks(now *draft) (engine.Registration, error) {
	b := s.boot
	if b.fixed == nil {
		spec, final := s.finalSpec(now)
		if !final {
			return s.registration(now.spec, nil, true)
		}
		// A plug-in's spec is not worth fixing without its ranks, since the engine can serve as stock.
		var needed []engine.Worker
		if s.plugin != nil {
			needed = now.workers
		}
		if _, err := s.registration(spec, needed, false); err != nil {
			return engine.Registration{}, err
		}
		b.fixed, b.source = &draft{spec: spec, mirror: now.mirror}, s.source()
	}
	bare, _ := s.registration(b.fixed.spec, nil, false) // It was checked when it was fixed.
	if !s.fitsBoot() {
		return bare, nil
	}
	if err := disagreement(b.fixed.spec, b.learned.reading); err != nil {
		return bare, err
	}
	whole, err := s.registration(b.fixed.spec, now.workers, false)
	if err != nil {
		return bare, err
	}
	return whole, nil
}

// fitsBoot reports whether the present ranks belong to the boot's spec. After a switch of role they wait for the next boot.
func (s *server) fitsBoot() bool {
	b := s.boot
	if s.NodeRank > 0 && b.source.byPlugin && s.plugin != nil && sameSide(b.fixed.spec.Role, s.plugin.Spec.Role) {
		b.source = s.source()
	}
	return b.source == s.source()
}

func sameSide(registered, reported engine.Role) bool {
	return reported == registered || reported == engine.Both
}

// finalSpec returns the spec to fix, once there is nothing more to learn.
func (s *server) finalSpec(now *draft) (spec engine.Spec, final bool) {
	b, l := s.boot, &s.boot.learned
	switch {
	case s.portOwner != nil || len(b.found) > 0:
	case s.plugin != nil && s.NodeRank > 0:
		// All leases of a boot must send one spec, and only node 0 has all that goes into it.
		if nodes := &s.agent.nodes; nodes.lacksRanks(b.id) && sameSide(nodes.own.Role, s.plugin.Spec.Role) {
			return nodes.own.Spec, true
		}
	case !now.isWhole():
	case s.plugin != nil && s.awaitsEventSources(l):
	case s.plugin != nil:
		final = now.weights != nil || !s.takesWeights(s.plugin)
	case s.isLiteral() && s.NodeRank > 0 && s.Pod != "": // Only node 0 knows the pod in the spec.
		if own := s.agent.nodes.of(b.id); own != nil && !own.Provisional && !isSibling(s.agent.bootID, b.id) {
			return own.Spec, true
		}
	case s.isLiteral():
		final = s.NodeRank == 0 || !isSibling(s.agent.bootID, b.id)
	case s.NodeRank > 0 || !l.asked:
	case s.selfRegisters() && s.engine.Recognized && s.canAsk() && b.lacking < probesBeforeWarning: // Its connector may yet do so.
	case now.mirror == nil:
		final = true
	case s.sharesBoot() && !s.isSidecar() && len(now.workers) == 0: // Another node's plug-in would take its ranks for missing.
	default:
		final = !now.mirror.TellsSizes || l.reading.Parallel.TP != 0 || l.engine.Answered()
	}
	return now.spec, final
}

// readiness gives the gravest reason why the engine should get no requests.
func (s *server) readiness() (reason string, ready bool) {
	lost := s.agent.nodes.unreachable()
	switch {
	case s.agent.isStopping():
		return shuttingDown, false
	case len(lost) > 0:
		return fmt.Sprintf("node %.400s is lost: it has no lease, and node 0 cannot reach it", strings.Join(lost, ", ")), false
	case s.portOwner != nil || !s.boot.wasReady:
		return cmp.Or(s.health.Reason, engine.ReasonStarting), false
	case s.downLink != "":
		return fmt.Sprintf("the fabric interface %s of %s is down", s.downLink, s.node.Name), false
	}
	return s.health.Reason, s.health.Ready
}

// rankHosts are the addresses at which peers may dial this node's ranks.
func (s *server) rankHosts(now *draft) []string {
	given, _ := s.boot.learned.engine.HostIP()
	hosts := []string{given, s.guessedHost}
	for _, at := range now.sideChannels {
		hosts = append(hosts, at.Host)
	}
	for i := range now.workers {
		hosts = append(hosts, now.workers[i].Host)
	}
	return slices.DeleteFunc(slices.Compact(hosts), func(host string) bool { return host == "" })
}

func (s *server) nodeWith(sideChannels []engine.HostPort) *engine.Node {
	node := s.node
	node.Port = s.agent.nodes.port
	for i, at := range sideChannels {
		host, err := engine.ParseHost("", at.Host)
		// Loopback is no claim among machines, and the engine refuses a bad address itself.
		valid := err == nil && at.Port >= 1 && at.Port <= 1<<16-1 && (!engine.IsLoopback(host) || !s.hasRemoteRegistry())
		if valid && (!s.isRank || i == s.portOffset) && len(node.SideChannels) < engine.MaxSideChannels {
			node.SideChannels = append(node.SideChannels, engine.HostPort{Host: host, Port: at.Port})
		}
	}
	return &node
}

// warningsOf has first those that keep the engine from serving, as the registry keeps only a few.
func (s *server) warningsOf(now *draft, body *engine.Registration, problem error) (warnings []string) {
	b, l := s.boot, &s.boot.learned
	add := func(errs ...error) {
		for _, err := range errs {
			if err != nil {
				warnings = append(warnings, err.Error())
			}
		}
	}
	var conflict error
	if b.lease != nil {
		conflict = b.lease.conflict
	}
	if s.givesMoreThanLabels() {
		add(conflict)
	}
	add(s.portErr, problem)
	if l.readErr != nil && l.engine.Answered() {
		add(fmt.Errorf("cannot read the bootstrap server: %w", l.readErr))
	}
	loggedElsewhere := len(warnings)

	if b.fixed == nil && b.lacking >= probesBeforeWarning && !now.isWhole() {
		add(fmt.Errorf("the engine has been healthy for over %v, but has not registered, and the agent cannot learn its spec: "+
			"see the engine's log, or give the agent --role and --model", (probesBeforeWarning * s.Interval).Round(time.Millisecond)))
	}
	if l.asked && body.Role == "" && now.noRole != "" && s.isSidecar() {
		warnings = append(warnings, now.noRole+": give --role")
	}
	if slices.ContainsFunc(now.workers, func(w engine.Worker) bool { return engine.IsLoopback(w.Host) }) && s.hasRemoteRegistry() {
		warnings = append(warnings, "the ranks are on loopback, where a peer on another machine would dial itself: "+
			"set SGLANG_HOST_IP or VLLM_HOST_IP to the address that peers can reach")
	}
	if s.pluginFailure != "" {
		warnings = append(warnings, s.pluginFailure)
	}
	warnings = slices.Concat(warnings, s.agent.reported.Stock, s.warnings, now.warnings)
	if conflict == nil && len(b.found) == 0 {
		warnings = append(warnings, now.stockWarnings...)
	}
	add(l.askErr)
	if now.weights != nil {
		add(now.weights.err)
	}
	s.logOnce(warnings[loggedElsewhere:])
	return warnings
}
