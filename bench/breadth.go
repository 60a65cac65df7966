package main

import (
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
		body := b.referenceReply(ctx, r, r.handshake(producer), producer, engineWorkers)
		check(checkHandshake(body, producer, engineWorkers))
		name := "engine of " + count(dp*engineWorkers) + " workers"
		field, sizes = append(field, r.contender(name, b.repeaters(r.address, r.handshake(producer), body))), append(sizes, float64(len(body)))
	}
	b.race(ctx, field...)
	b.compare(fmt.Sprintf("Handshake for 8 peers, %s (a reply of %s, against %s)", field[1].name, size(sizes[1]), size(sizes[0])), field[1], field[0], nil)
}
