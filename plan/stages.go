package plan

import (
	"sort"

	"github.com/kvregistry/kvregistry/engine"
)

// A pipeline splits a model's layers into stages.
type pipeline struct {
	size, layers int
	// starts is set only for an explicit split.
	starts []int
}

func newPipeline(p engine.Parallel, layers int) pipeline {
	line := pipeline{size: p.PP, layers: layers}
	if len(p.PPLayers) == p.PP {
		line.starts = make([]int, p.PP+1)
		for i, n := range p.PPLayers {
			line.starts[i+1] = line.starts[i] + n
		}
	}
	return line
}

// start is a stage's first layer, and the layer count for the stage after the
// last. vLLM gives the spare layers to the stages just before the last one.
func (l pipeline) start(stage int) int {
	if l.starts != nil {
		return l.starts[stage]
	}
	spare := l.layers % l.size
	return stage*(l.layers/l.size) + min(max(stage-(l.size-1-spare), 0), spare)
}

func (l pipeline) depth(stage int) int { return l.start(stage+1) - l.start(stage) }

// overlapping is the stages that hold a layer of the other pipeline's stage.
func (l pipeline) overlapping(other pipeline, stage int) span {
	if l.layers == 0 {
		// The checks let through only equal sizes, or a side with one stage.
		if l.size == other.size {
			return between(stage, stage+1)
		}
		return between(0, l.size)
	}
	after := func(layer int) int {
		return sort.Search(l.size, func(i int) bool { return l.start(i) > layer })
	}
	return between(after(other.start(stage))-1, after(other.start(stage+1)-1))
}

// stages links pipeline stages by the layers that they share.
type stages struct {
	producer, consumer pipeline
	// everyPair also links the stages that share none.
	everyPair bool
}

func (p *pair) stages() stages {
	return stages{producer: newPipeline(p.p, p.layers), consumer: newPipeline(p.c, p.layers)}
}

func (s stages) producersOf(consumer int) span {
	if s.everyPair {
		return between(0, s.producer.size)
	}
	return s.producer.overlapping(s.consumer, consumer)
}

func (s stages) consumersOf(producer int) span {
	if s.everyPair {
		return between(0, s.consumer.size)
	}
	return s.consumer.overlapping(s.producer, producer)
}

// shared is the layers that two stages both hold, and false if there are none.
func (s stages) shared(producer, consumer int) ([2]int, bool) {
	from := max(s.producer.start(producer), s.consumer.start(consumer))
	to := min(s.producer.start(producer+1), s.consumer.start(consumer+1))
	if from >= to {
		return [2]int{}, s.producer.layers == 0
	}
	return [2]int{from, to}, true
}

// layerCount is what a spec says about the model's depth, or 0.
func layerCount(s *engine.Spec) int {
	if s.Model.Layers > 0 {
		return s.Model.Layers
	}
	total := 0
	for _, n := range s.Parallel.PPLayers {
		total += n
	}
	return total
}
