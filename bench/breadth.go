package main

import (
	"bytes"
	"context"
	"fmt"

	"github.com/kvregistry/kvregistry/engine"
)

// handshakesByEngineSize asks for the same eight peers of a small engine and of a wide one.
func handshakesByEngineSize(ctx context.Context, b *bench) {
	r := b.startRegistry(ctx, nil)
	b.addConsumer(ctx, r)
	var (
		field []*contender
		sizes []float64
	)
	for i, dp := range []int{1, b.scaled(512, 2)} {
		producer := boot{engine: i}
		t := shape{parallel: engine.Parallel{DP: dp, TP: engineWorkers}}.templates(b.secret)[0]
		check(t.register(ctx, b.connect(r.address), producer))
		get := r.handshake(producer, "&lean=true")
		body := b.referenceReply(ctx, r, get, producer, engineWorkers)
		check(checkHandshake(body, producer, engineWorkers))
		name := "engine of " + count(dp*engineWorkers) + " workers"
		field, sizes = append(field, r.contender(name, b.repeaters(r.address, get, body))), append(sizes, float64(len(body)))
	}
	b.race(ctx, field...)
	title := fmt.Sprintf("Lean handshake for 8 peers, %s (a reply of %s, against %s)", field[1].name, size(sizes[1]), size(sizes[0]))
	b.headline(func() { b.compare(title, field[1], field[0], atLeast(0.9)) })
}

// filtersByFleetSize finds one engine by its address, in a fleet and in one of ten times the size.
func filtersByFleetSize(ctx context.Context, b *bench) {
	var field []*contender
	for _, engines := range []int{b.scaled(20480, 40), b.scaled(2048, 4)} {
		r := b.startRegistry(ctx, nil)
		b.populateLightly(ctx, r, 0, engines)
		get := r.get("/engines?address=" + boot{}.name() + ".example:8000")
		body := bytes.Clone(must(b.connect(r.address).askUntilServed(ctx, get)))
		if got, ok := bootIn(body); !ok || got != (boot{}) {
			failf("wrong answer: %.200s", body)
		}
		field = append(field, r.contender(count(engines)+" engines", b.repeaters(r.address, get, body)))
	}
	b.race(ctx, field...)
	b.compare("Finding an engine by address among "+field[0].name, field[0], field[1], atLeast(0.9))
}
