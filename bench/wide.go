package main

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
)

// slack is how much more than linear growth is put down to noise.
const slack = 1.25

// wideStart is what it took, each time, for an engine's processes to register.
type wideStart struct {
	processes                                        int
	seconds, events, eventBytes, requests, etcdBytes []float64
}

// wideEngine has all the processes of one engine register at once, at two widths.
func wideEngine(ctx context.Context, b *bench) {
	r := b.startReplica(ctx)
	s := b.watch(r)
	quarter := b.scaled(8, 1) * engineWorkers
	narrow, wide := &wideStart{processes: quarter}, &wideStart{processes: 4 * quarter}
	b.profiled(ctx, "wide", r, func() {
		for i := range b.repeats {
			b.progress.at("round %d of %d", i+1, b.repeats)
			narrow.run(ctx, r, s, boot{engine: 2 * i})
			wide.run(ctx, r, s, boot{engine: 2*i + 1})
		}
	})
	title := fmt.Sprintf("%d processes of one engine at once: ", wide.processes)
	against := fmt.Sprintf("%d processes: ", narrow.processes)
	ready := median(wide.seconds)
	b.report(row{what: title + "ready", got: span(ready), baseline: against + span(median(narrow.seconds)), goal: goal{"within 2 s", ready <= 2}})
	growth := func(what string, format func(float64) string, of, from []float64) {
		ratio := median(of) / median(from)
		b.report(row{what: title + what, got: format(median(of)), baseline: against + format(median(from)), ratio: ratio, goal: goal{"linear", ratio <= 4*slack}})
	}
	growth("events", count, wide.events, narrow.events)
	growth("bytes of events", size, wide.eventBytes, narrow.eventBytes)
	growth("etcd requests", count, wide.requests, narrow.requests)
	growth("bytes to and from etcd", size, wide.etcdBytes, narrow.etcdBytes)
}

// run times from the first connection until a watcher sees the engine ready.
func (w *wideStart) run(ctx context.Context, r *registry, s *stream, b boot) {
	templates := shape{parallel: engine.Parallel{DP: w.processes / engineWorkers, TP: engineWorkers}, leasePerWorker: true}.templates(r.secret)
	requestsBefore, bytesBefore := r.etcd.traffic()
	began, watched := time.Now(), make(chan error, 1)
	go func() { watched <- w.follow(s, b, began) }()
	var processes errgroup.Group
	for _, t := range templates {
		processes.Go(func() error {
			c := &conn{address: r.address}
			defer c.close()
			return t.register(ctx, c, b)
		})
	}
	check(processes.Wait())
	select {
	case err := <-watched:
		check(err)
	case <-time.After(patience):
		failf("the watch never showed %s ready", b.name())
	}
	requests, traffic := r.etcd.traffic()
	w.requests, w.etcdBytes = append(w.requests, requests-requestsBefore), append(w.etcdBytes, traffic-bytesBefore)
}

func (w *wideStart) follow(s *stream, b boot, began time.Time) error {
	for events, total := 1.0, 0; ; events++ {
		data, err := s.next(engine.EventEngine)
		if err != nil {
			return err
		}
		total += len(data)
		if got, _ := bootIn(data); got == b && bytes.Contains(data, []byte(`"state":"ready"`)) {
			w.seconds, w.events, w.eventBytes = append(w.seconds, time.Since(began).Seconds()), append(w.events, events), append(w.eventBytes, float64(total))
			return nil
		}
	}
}
