package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
)

// slack is how much more than linear growth is put down to noise.
const slack = 1.25

// assembly is what it took, each time, for an engine's processes to register.
type assembly struct {
	processes                                        int
	seconds, events, eventBytes, requests, etcdBytes []float64
}

// wideEngine has all the processes of one engine register at once, at two widths.
func wideEngine(ctx context.Context, b *bench) error {
	r, err := b.startReplica(ctx)
	if err != nil {
		return err
	}
	s, err := b.watch(r)
	if err != nil {
		return err
	}
	quarter := b.scaled(8, 1) * engineWorkers
	narrow, wide := &assembly{processes: quarter}, &assembly{processes: 4 * quarter}
	if err := b.profiled(ctx, "wide", r, func() (err error) {
		for i := 0; i < b.repeats && err == nil; i++ {
			b.progress.at("round %d of %d", i+1, b.repeats)
			if err = narrow.run(ctx, r, s, boot{engine: 2 * i}); err == nil {
				err = wide.run(ctx, r, s, boot{engine: 2*i + 1})
			}
		}
		return err
	}); err != nil {
		return err
	}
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
	return nil
}

// run times from the first connection until a watcher sees the engine ready.
func (a *assembly) run(ctx context.Context, r *registry, s *stream, b boot) error {
	templates := shape{parallel: engine.Parallel{DP: a.processes / engineWorkers, TP: engineWorkers}, leasePerWorker: true}.templates(r.secret)
	requestsBefore, bytesBefore, err := r.etcd.traffic()
	if err != nil {
		return err
	}
	began, watched := time.Now(), make(chan error, 1)
	go func() { watched <- a.follow(s, b, began) }()
	var processes errgroup.Group
	for _, t := range templates {
		processes.Go(func() error {
			c := &conn{address: r.address}
			defer c.close()
			return t.register(ctx, c, b)
		})
	}
	if err := processes.Wait(); err != nil {
		return err
	}
	select {
	case err = <-watched:
	case <-time.After(patience):
		return fmt.Errorf("the watch never showed %s ready", b.name())
	}
	requests, traffic, trafficErr := r.etcd.traffic()
	a.requests, a.etcdBytes = append(a.requests, requests-requestsBefore), append(a.etcdBytes, traffic-bytesBefore)
	return errors.Join(err, trafficErr)
}

func (a *assembly) follow(s *stream, b boot, began time.Time) error {
	for events, total := 1.0, 0; ; events++ {
		data, err := s.next(engine.EventEngine)
		if err != nil {
			return err
		}
		total += len(data)
		if got, _ := bootIn(data); got == b && bytes.Contains(data, []byte(`"state":"ready"`)) {
			a.seconds, a.events, a.eventBytes = append(a.seconds, time.Since(began).Seconds()), append(a.events, events), append(a.eventBytes, float64(total))
			return nil
		}
	}
}
