package plan

import "github.com/kvregistry/kvregistry/engine"

// A grid is how vllm-ascend lays out a stage. Its TP ranks run through head
// groups, then copies of the cache, then DCP ranks. PCP multiplies the shards.
type grid struct{ groups, replicas, dcp, pcp int }

// newGrid has no replicas if DCP does not fit among the ranks that share a head.
func newGrid(sizes engine.Parallel, heads int) grid {
	g := grid{groups: sizes.TP, dcp: sizes.DCP, pcp: sizes.PCP}
	if heads > 0 && sizes.TP%heads == 0 {
		g.groups = heads
	}
	if sharing := sizes.TP / g.groups; sharing%g.dcp == 0 {
		g.replicas = sharing / g.dcp
	}
	return g
}

func (g grid) shards() int { return g.pcp * g.dcp }

func (g grid) slot(group, replica, shard int) slot {
	return slot{(group*g.replicas+replica)*g.dcp + shard%g.dcp, shard / g.dcp}
}

func (g grid) place(s slot) (group, replica, shard int) {
	return s.tp / g.dcp / g.replicas, s.tp / g.dcp % g.replicas, s.pcp*g.dcp + s.tp%g.dcp
}

// checkAscendGrids has the rules of both Ascend connectors. It reports whether
// both engines have a grid.
func (p *pair) checkAscendGrids() bool {
	if p.p.TP < p.c.TP && eitherDivides(p.p.TP, p.c.TP) {
		p.refuseTP(TPNotDivisible, "%s needs the producer's to be a multiple of the consumer's", p.name)
	}
	w := p.byReplicas()
	if w.from.shards()%p.c.DCP != 0 {
		p.refuseDCP(DCPMismatch, "%s needs the producer's, times its pcp of %d, to be a multiple of the consumer's", p.name, p.p.PCP)
	}
	if w.from.replicas == 0 || w.to.replicas == 0 {
		p.refuseDCP(Unsupported, "%s needs each to divide the number of TP ranks that share a KV head, by model.kv_heads or model.mla", p.name)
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
	return replicaSets{from: newGrid(p.p, p.heads), to: newGrid(p.c, p.heads), shardsPerBlock: 1}
}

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
			for block := range congruent(0, w.from.shards()/w.shardsPerBlock, shard, w.to.dcp).all() {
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
	n := w.groupRatio() * w.candidates(replica).count * w.from.shards() / w.to.dcp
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
