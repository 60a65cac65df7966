package plan

import "github.com/kvregistry/kvregistry/engine"

// A grid is how vllm-ascend lays out a stage. Its TP ranks run through head
// groups, then copies of the cache, then DCP ranks.
type grid struct {
	groups, replicas, dcp, pcp int
	pcpUse                     pcpUse
}

// pcpUse says what tells the PCP ranks of one TP rank apart.
type pcpUse int

const (
	// pcpShards multiplies the shards.
	pcpShards pcpUse = iota
	// pcpCopies multiplies the copies, which are numbered through all TP ranks of one PCP rank first.
	pcpCopies
	// pcpInDCP makes DCP groups run through the PCP ranks first, and then through the TP ranks.
	pcpInDCP
)

// newGrid has no replicas if DCP does not fit among the ranks that share a head.
func newGrid(sizes engine.Parallel, heads int, use pcpUse) grid {
	g := grid{groups: sizes.TP, dcp: sizes.DCP, pcp: sizes.PCP, pcpUse: use}
	if heads > 0 && sizes.TP%heads == 0 {
		g.groups = heads
	}
	sharing := sizes.TP / g.groups
	if use != pcpShards {
		sharing *= g.pcp
	}
	if sharing%g.dcp == 0 {
		g.replicas = sharing / g.dcp
	}
	return g
}

func (g grid) shards() int {
	if g.pcpUse == pcpShards {
		return g.pcp * g.dcp
	}
	return g.dcp
}

func (g grid) slot(group, replica, shard int) slot {
	index := (group*g.replicas+replica)*g.dcp + shard%g.dcp
	switch g.pcpUse {
	case pcpCopies:
		perPCP := g.replicas / g.pcp
		return slot{group*perPCP + replica%perPCP, replica / perPCP}
	case pcpInDCP:
		return slot{index / g.pcp, index % g.pcp}
	default:
		return slot{index, shard / g.dcp}
	}
}

func (g grid) place(s slot) (group, replica, shard int) {
	switch g.pcpUse {
	case pcpCopies:
		perPCP := g.replicas / g.pcp
		return s.tp / perPCP, s.pcp*perPCP + s.tp%perPCP, 0
	case pcpInDCP:
		s = slot{tp: s.tp*g.pcp + s.pcp}
	}
	return s.tp / g.dcp / g.replicas, s.tp / g.dcp % g.replicas, s.pcp*g.dcp + s.tp%g.dcp
}

func (p *pair) hasPCPReplicas() bool {
	return p.name == engine.Ascend && p.bothHave(pcpReplicas) || p.name == engine.AscendHybrid
}

// onlyConsumerHasDCP reports whether each consumer worker picks its own blocks out of a whole copy.
func (p *pair) onlyConsumerHasDCP() bool { return p.p.DCP == 1 && p.c.DCP > 1 && p.hasPCPReplicas() }

func (p *pair) checkAscendTP() {
	if p.p.TP < p.c.TP && eitherDivides(p.p.TP, p.c.TP) {
		p.limit(TPNotDivisible, p.tp(), "%s needs the producer's to be a multiple of the consumer's", p.name)
	}
}

// checkAscendGrids has the rules of the Ascend connectors that take DCP. It reports whether
// both engines have a grid.
func (p *pair) checkAscendGrids(w replicaSets) bool {
	p.checkAscendTP()
	switch {
	case w.from.shards()%p.c.DCP == 0:
	case !p.hasPCPReplicas():
		p.limit(DCPMismatch, p.dcp(), "%s needs the producer's, times its pcp of %d, to be a multiple of the consumer's", p.name, p.p.PCP)
	case p.c.DCP%p.p.DCP != 0:
		p.limit(DCPMismatch, p.dcp(), "one must divide the other")
	}
	if w.from.replicas == 0 || w.to.replicas == 0 {
		p.unknown(Unsupported, p.dcp(),
			"%s needs each to divide the number of TP ranks that share a KV head, by model.kv_heads or model.mla", p.name)
		return false
	}
	return p.p.TP%p.c.TP == 0
}

// replicaSets is the wiring of two grids. A consumer worker is linked to the
// groups that hold its heads, the shards that hold its tokens, and the replicas
// whose number equals its own modulo period.
type replicaSets struct {
	from, to grid
	period   int
	// shardsPerBlock is how many neighbouring producer shards fill one consumer block.
	shardsPerBlock int
}

func (p *pair) byReplicas() replicaSets {
	use, consumer := pcpShards, p.c
	switch {
	case !p.hasPCPReplicas():
	case p.p.DCP == 1: // The consumer then chooses its sources as if it had no DCP.
		use, consumer.DCP = pcpCopies, 1
	default:
		use = pcpInDCP
	}
	return replicaSets{from: newGrid(p.p, p.heads, use), to: newGrid(consumer, p.heads, pcpShards), shardsPerBlock: 1}
}

// shardPeriod is the modulus under which a producer's and a consumer's shards share tokens.
func (w replicaSets) shardPeriod() int { return min(w.from.shards(), w.to.dcp) }

// groupRatio is how many producer groups make up a consumer group.
func (w replicaSets) groupRatio() int { return w.from.groups / w.to.groups }

// candidates is the producer replicas that may serve a consumer replica.
func (w replicaSets) candidates(replica int) span {
	return congruent(0, w.from.replicas, replica, w.period)
}

// spares is the producer replicas that serve nobody. The first consumer worker notifies them.
func (w replicaSets) spares() span {
	return between(min(w.to.replicas, w.period), w.period)
}

func (w replicaSets) producers(consumer int) []slot {
	slots := make([]slot, 0, w.fanIn(consumer))
	group, replica, shard := w.to.place(slot{tp: consumer})
	for g := range between(group*w.groupRatio(), (group+1)*w.groupRatio()).all() {
		for r := range w.candidates(replica).all() {
			for block := range congruent(0, w.from.shards()/w.shardsPerBlock, shard, w.shardPeriod()).all() {
				for i := range w.shardsPerBlock {
					slots = append(slots, w.from.slot(g, r, block*w.shardsPerBlock+i))
				}
			}
		}
	}
	if consumer == 0 {
		for r := range w.spares().all() {
			for i := range w.from.groups * w.from.shards() {
				slots = append(slots, w.from.slot(i/w.from.shards(), r, i%w.from.shards()))
			}
		}
	}
	return slots
}

func (w replicaSets) fanIn(consumer int) int {
	_, replica, _ := w.to.place(slot{tp: consumer})
	n := w.groupRatio() * w.candidates(replica).count * w.from.shards() / w.shardPeriod()
	if consumer == 0 {
		n += w.spares().count * w.from.groups * w.from.shards()
	}
	return n
}

func (w replicaSets) consumers(producer slot) span {
	group, replica, shard := w.from.place(producer)
	served := congruent(0, w.to.replicas, replica, w.period)
	if served.count == 0 {
		return between(0, 1)
	}
	first := w.to.slot(group/w.groupRatio(), served.first, shard/w.shardsPerBlock%w.to.dcp)
	if period := w.shardPeriod(); period < w.to.dcp {
		// The producer has the more copies then, so this one serves a single copy, in several shards.
		return span{first.tp, period, w.to.dcp / period}
	}
	return span{first.tp, served.step * w.to.dcp, served.count}
}

func (w replicaSets) duty(producer slot, consumer int) Duty {
	group, replica, shard := w.from.place(producer)
	_, own, _ := w.to.place(slot{tp: consumer})
	candidates := w.candidates(own)
	duty := Duty{Action: ActionNotify, PerRequest: candidates.count > 1}
	if replica != own%w.from.replicas {
		return duty
	}
	duty.Action = ActionTransfer
	if duty.PerRequest {
		for r := range candidates.all() {
			s := w.from.slot(group, r, shard)
			duty.Candidates = append(duty.Candidates, engine.Rank{TP: s.tp, PCP: s.pcp})
		}
	}
	return duty
}
