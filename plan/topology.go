package plan

import (
	"cmp"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
)

// topology is the product of two independent relations: which pipeline stages
// are linked, and which workers of two such stages are.
type topology struct {
	stages stages
	wiring wiring
	// layerOwners, if above 1, is the number of PCP ranks that divide the producer's layers among them.
	layerOwners int
}

// A slot is a producer worker's place in its stage. A consumer worker's is its
// TP rank alone.
type slot struct{ tp, pcp int }

// wiring links the workers of a producer stage to those of a consumer stage.
// No method walks a whole stage for a short answer, so that a share stays cheap.
type wiring interface {
	// producers lists the workers that a consumer worker is linked to, in any order.
	producers(consumer int) []slot
	// fanIn is the length of that list.
	fanIn(consumer int) int
	// consumers is the inverse of producers.
	consumers(producer slot) span
	// duty gives the action and any candidates of a link that exists.
	duty(producer slot, consumer int) Duty
}

func (t topology) producersOf(consumer engine.Rank) []Peer {
	slots := t.wiring.producers(consumer.TP)
	slices.SortFunc(slots, func(a, b slot) int { return cmp.Or(a.tp-b.tp, a.pcp-b.pcp) })
	linked := t.stages.producersOf(consumer.PP)
	peers := make([]Peer, 0, linked.count*len(slots))
	for stage := range linked.all() {
		consumerStages := t.stages.consumersOf(stage).count
		for _, s := range slots {
			duty := t.duty(stage, s, consumer.PP, consumer.TP)
			duty.Links = consumerStages * t.wiring.consumers(s).count
			peers = append(peers, Peer{engine.Rank{PP: stage, TP: s.tp, PCP: s.pcp}, duty})
		}
	}
	return peers
}

func (t topology) consumersOf(producer engine.Rank) []Peer {
	s := slot{producer.TP, producer.PCP}
	ranks := t.wiring.consumers(s)
	linked := t.stages.consumersOf(producer.PP)
	peers := make([]Peer, 0, linked.count*ranks.count)
	for stage := range linked.all() {
		producerStages := t.stages.producersOf(stage).count
		for tp := range ranks.all() {
			duty := t.duty(producer.PP, s, stage, tp)
			duty.Links = producerStages * t.wiring.fanIn(tp)
			peers = append(peers, Peer{engine.Rank{PP: stage, TP: tp}, duty})
		}
	}
	return peers
}

func (t topology) duty(producerStage int, producer slot, consumerStage, consumer int) Duty {
	layers, ok := t.stages.shared(producerStage, consumerStage)
	if total := t.stages.producer.layers; t.layerOwners > 1 && total > 0 {
		// SGLang gives the spare layers to the first ranks.
		start := func(rank int) int { return rank*(total/t.layerOwners) + min(rank, total%t.layerOwners) }
		layers = [2]int{start(producer.pcp), start(producer.pcp + 1)}
		ok = layers[0] < layers[1]
	}
	if !ok {
		return Duty{Action: ActionNotify}
	}
	duty := t.wiring.duty(producer, consumer)
	duty.Layers = layers
	for i := range duty.Candidates {
		duty.Candidates[i].PP = producerStage
	}
	return duty
}
