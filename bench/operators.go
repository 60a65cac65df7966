package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// question is one that an operator asks, with a check of its answer in a fleet of so many engines.
type question struct {
	what, path string
	right      func(body []byte, engines int) bool
	goal       func(ratio float64) goal
}

func operatorsQuestions() []question {
	events := func(want func(engines int) int) func([]byte, int) bool {
		return func(body []byte, engines int) bool {
			var page engine.FleetEvents
			return json.Unmarshal(body, &page) == nil && len(page.Events) == want(engines)
		}
	}
	return []question{
		{"Findings after a change", "/findings", func(body []byte, engines int) bool {
			var found engine.Findings
			// The benchmark's engines all give one worker address.
			return json.Unmarshal(body, &found) == nil && slices.ContainsFunc(found.Findings, func(f engine.Finding) bool { return len(f.Engines) == engines })
		}, atMost(15)},
		{"The newest 1,000 events", "/events?order=newest&kind=started", events(func(engines int) int { return min(engines, 1000) }), atMost(2)},
		{"One engine's events", "/events?engine=" + boot{}.name(), events(func(int) int { return 1 }), atMost(15)},
	}
}

// operatorsByFleetSize has one client ask. A write comes before each question, so that no answer is a kept one.
func operatorsByFleetSize(ctx context.Context, b *bench) {
	sizes := []int{b.scaled(20480, 40), b.scaled(2048, 4)}
	var registries []*registry
	for _, engines := range sizes {
		r := b.startRegistry(ctx, nil)
		b.populateLightly(ctx, r, 0, engines/2)
		decoder := shape{role: engine.Decode, portsOnly: true}.templates(b.secret)[0]
		b.forEach(ctx, r.address, engines-engines/2, func(c *conn, i int) error { return decoder.register(ctx, c, boot{engine: engines/2 + i}) })
		registries = append(registries, r)
	}
	again := shape{portsOnly: true}.templates(b.secret)[0]
	for _, q := range operatorsQuestions() {
		var times [2][]float64
		for range b.scaled(50, 2) {
			for i, r := range registries {
				c := &conn{address: r.address}
				check(again.register(ctx, c, boot{engine: 1}))
				began := time.Now()
				body := must(c.ask(request(http.MethodGet, namespacePath+q.path, r.secret, nil)))
				times[i] = append(times[i], time.Since(began).Seconds())
				if !q.right(body, sizes[i]) {
					failf("%s: wrong answer: %.200s", q.what, body)
				}
				c.close()
			}
		}
		ratio := median(times[0]) / median(times[1])
		b.report(row{
			what: fmt.Sprintf("%s, among %s engines", q.what, count(sizes[0])), got: span(median(times[0])),
			baseline: fmt.Sprintf("%s engines: %s", count(sizes[1]), span(median(times[1]))), ratio: ratio, goal: q.goal(ratio),
		})
	}
}
