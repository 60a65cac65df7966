package feed

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
)

// forgetAfter is how long a worker may fail its probes and still return on them alone, unless the registry has it as ready.
const forgetAfter = 10 * time.Minute

// departure is why a worker cannot be in the router.
type departure struct {
	cause string
	// serves says that the worker still answers requests.
	serves bool
}

// candidates returns the workers that could serve, by key: the ready ones, and those fed before that nothing speaks against.
func (s *step) candidates() (members []*member) {
	ready, known := s.readyWorkers(), s.knownWorkers()
	all := maps.Clone(ready)
	for key, old := range known {
		if now, ok := ready[key]; ok && s.replaces(now, old.Worker) {
			continue
		}
		s.out.ListDown = true
		w := s.reports.complete(old.Worker)
		if d := s.removalReason(w); d.cause == "" {
			all[key] = w
		} else {
			s.departures[w.Boots.firstID()] = d
		}
	}
	for _, key := range slices.Sorted(maps.Keys(all)) {
		m, old := s.newMember(all[key]), known[key]
		if !old.Boots.same(m.Boots) {
			old = remembered{}
		}
		m.mine = s.selectsRole(m.Role)
		m.otherSide, m.lapsed = !m.mine, s.Table.Settled && !ready[key].Boots.same(m.Boots)
		if s.passesProbes(m, old) {
			s.recall(m, old)
			members = append(members, m)
		}
	}
	return members
}

// onlyStandalone reports whether the router has nothing to pair, so that its engines need not agree with each other.
func (s *step) onlyStandalone() (only bool) {
	for _, e := range s.Table.Engines {
		if hasItsEndpoint(e) && s.selectsButForRole(&e.Spec) {
			if !fleet.IsStandalone(&e.Spec) {
				return false
			}
			only = true
		}
	}
	for _, w := range s.listed {
		if w.Role != engine.Both || w.Spec != nil && !fleet.IsStandalone(w.Spec) {
			return false
		}
		only = only || w.Spec != nil
	}
	return only
}

// knownWorkers are the only ones that may stay without being ready. A new feed has them from the router.
func (s *step) knownWorkers() map[string]remembered {
	if s.prev.workers != nil && !s.Router.ListsLate {
		return s.prev.workers
	}
	known := map[string]remembered{}
	for _, m := range s.listed {
		if !m.foreign() && m.phase == Routed && len(m.Boots) > 0 {
			known[m.key] = remembered{Worker: m.Worker}
		}
	}
	maps.Copy(known, s.prev.workers)
	return known
}

// replaces reports whether the table's ready worker is the truth about its endpoint. It is not
// if it has only some of the DP engines that were fed, or may be what etcd has left after a loss of data.
func (s *step) replaces(now, old Worker) bool {
	if !slices.ContainsFunc(now.Boots, func(b Boot) bool { return !old.Boots.includes(b.ID) }) {
		return len(now.Boots) == len(old.Boots)
	}
	return s.Table.Settled || now.Boots.same(old.Boots) || now.Boots.newest() > old.Boots.newest()
}

// removalReason is zero if a known worker that is not ready may stay.
func (s *step) removalReason(w Worker) departure {
	if !s.maySelect(w) {
		return departure{cause: "the feed's filter does not select it", serves: true}
	}
	if err := s.Refused[w.Name()]; err != nil && !errors.Is(err, ErrPending) {
		return departure{cause: err.Error()}
	}
	return s.reports.against(w)
}

// passesProbes asks a fed worker itself when the registry cannot vouch for it.
func (s *step) passesProbes(m *member, old remembered) bool {
	switch {
	case old.URL == "" || s.Table.Settled && !m.lapsed:
		return true
	case !s.Dials:
		if m.lapsed {
			s.departures[m.Boots.firstID()] = departure{cause: "its leases have lapsed"}
		}
		return !m.lapsed
	}
	p := s.probe(m.Worker)
	// Without a lapse, only the probes speak against it. A feed that is cut off must not empty the router.
	dead := p.Failed() && (m.lapsed || s.someAnswer && (p.EverAnswered || p.Refused()))
	if !dead && (old.failingSince.IsZero() || p.Answering()) {
		return true
	}
	cause := "it fails its probes"
	if p.Err != nil {
		cause += ": " + p.Err.Error()
	}
	s.departures[m.Boots.firstID()] = departure{cause: cause}
	if m.mine && !m.lapsed {
		s.leaveOut(m.Worker, Exclusion{Kind: Refused, Reason: "it fails its probes, while the registry is away or unsettled"})
	}
	// Whatever listens next on a closed port is another boot, which can tell the registry.
	since := cmp.Or(old.failingSince, s.Now)
	if !m.lapsed || !p.Refused() && s.Now.Sub(since) < forgetAfter {
		s.next.workers[m.key] = remembered{Worker: m.Worker, failingSince: since}
	}
	return false
}

// recall notes the candidate's place in the router, and in the last step.
func (s *step) recall(m *member, old remembered) {
	m.Pool = old.Pool
	// The feeds of two roles share no memory, so they go by the router alone.
	m.wasChosen = old.chosen && s.Filter.Role == ""
	m.checked = m.wasChosen && old.Spec != nil && s.prev.labelling == s.labelling
	for _, w := range s.listedAt[m.key] {
		if w.phase == Leaving || w.phase == Retired || !w.foreign() && !w.Boots.same(m.Boots) || m.routed() {
			continue
		}
		m.listed, m.phase, m.owner = true, w.phase, w.owner
		if !m.wasChosen {
			m.Pool = w.Pool
		}
	}
	if failed := s.prev.failedAt[m.Boots.firstID()]; s.Now.Sub(failed) < retrySwitchAfter {
		s.next.failedAt[m.Boots.firstID()] = failed
	}
}

// readyWorkers returns, by key, the endpoints whose engines are all there and ready, and that the router can take.
func (s *step) readyWorkers() map[string]Worker {
	byKey := map[string][]*engine.Summary{}
	for _, e := range s.Table.Engines {
		if hasItsEndpoint(e) && s.selectsButForRole(&e.Spec) {
			key := engine.CanonicalEndpoint(e.Endpoint)
			byKey[key] = append(byKey[key], e)
		}
	}
	ready := map[string]Worker{}
	for _, key := range slices.Sorted(maps.Keys(byKey)) {
		if engines := s.wholeServer(byKey[key]); engines != nil && s.accepted(NewWorker(engines...)) {
			ready[key] = NewWorker(engines...)
		}
	}
	return ready
}

func (s *step) accepted(w Worker) bool {
	err := s.Refused[w.Name()]
	if err == nil {
		return true
	}
	kind := Refused
	if errors.Is(err, ErrPending) {
		kind = Waiting
		s.recheck(busyInterval)
	}
	if s.selectsRole(w.Role) {
		s.leaveOut(w, Exclusion{Kind: kind, Reason: err.Error()})
	}
	return false
}

// hasItsEndpoint is false for an engine that has lost its endpoint to another, or has not claimed it yet.
func hasItsEndpoint(e *engine.Summary) bool {
	return e.Endpoint != "" && !e.EndpointTaken() && !e.Provisional
}

// dpSpan is a half-open range of a server's DP ranks.
type dpSpan struct{ from, to int }

func spanOf(e *engine.Summary) dpSpan {
	return dpSpan{e.Parallel.DPOffset, e.Parallel.DPOffset + max(e.Parallel.DP, 1)}
}

func (a dpSpan) union(b dpSpan) dpSpan { return dpSpan{min(a.from, b.from), max(a.to, b.to)} }

// wholeServer orders the engines of one endpoint, or returns nil unless all are there and ready. No engine says how
// many others share its endpoint, so only the memory tells a server that has lost one from a smaller server.
func (s *step) wholeServer(engines []*engine.Summary) []*engine.Summary {
	slices.SortFunc(engines, func(a, b *engine.Summary) int {
		return cmp.Or(cmp.Compare(a.Parallel.DPOffset, b.Parallel.DPOffset), cmp.Compare(b.Generation, a.Generation))
	})
	// Of two boots with one DP offset, only the later one can be listening.
	engines = slices.CompactFunc(engines, func(a, b *engine.Summary) bool { return a.Parallel.DPOffset == b.Parallel.DPOffset })
	needed := spanOf(engines[0])
	for _, e := range engines {
		needed = needed.union(spanOf(e)).union(cmp.Or(s.prev.dpSpans[e.BootID], needed))
	}
	next, whole := needed.from, true
	for _, e := range engines {
		s.next.dpSpans[e.BootID] = needed
		whole = whole && e.State == engine.Ready && spanOf(e).from <= next
		next = max(next, spanOf(e).to)
	}
	if !whole || next < needed.to {
		return nil
	}
	return engines
}
