package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// caller makes one request on its own connection, and checks the answer.
type caller func() error

// contender is one way to answer a question, under a closed loop of callers.
type contender struct {
	name    string
	callers []caller
	// servers are charged for their CPU time.
	servers []pid
	// registry is nil for a baseline.
	registry *registry
	// meanwhile, if set, runs during each turn, until its context ends.
	meanwhile func(context.Context) error
	tally
}

// tally is what a contender's turns have added up to.
type tally struct {
	rates, tails        []float64
	answered, shed, cpu float64
}

// race gives the contenders turns in rotation, so that a change in the machine's
// speed falls on all alike. A first, short turn opens connections and is dropped.
func (b *bench) race(ctx context.Context, contenders ...*contender) {
	for _, c := range contenders {
		b.progress.at("warming up %s", c.name)
		check(c.turn(ctx, b.round/5))
		c.tally = tally{}
	}
	for round := range b.repeats {
		for _, c := range contenders {
			b.progress.at("round %d of %d, %s", round+1, b.repeats, c.name)
			check(c.turn(ctx, b.round))
		}
	}
	for _, c := range contenders {
		if c.answered == 0 {
			failf("%s: every request was %w", c.name, errShed)
		}
		b.profileTurn(ctx, c)
	}
}

// profileTurn gives a registry one more turn, for the profiler, which is not counted.
func (b *bench) profileTurn(ctx context.Context, c *contender) {
	if b.profiles == "" || c.registry == nil {
		return
	}
	b.progress.at("profiling %s", c.name)
	spare := *c
	spare.tally = tally{}
	b.profiled(ctx, c.name, c.registry, func() { check(spare.turn(ctx, 3900*time.Millisecond)) })
}

func (c *contender) turn(ctx context.Context, length time.Duration) error {
	cpuBefore, began := cpuSeconds(c.servers...), time.Now()
	latencies, err := c.drive(ctx, length)
	if err != nil {
		return fmt.Errorf("%s: %w", c.name, err)
	}
	c.rates = append(c.rates, float64(len(latencies))/time.Since(began).Seconds())
	c.cpu += cpuSeconds(c.servers...) - cpuBefore
	c.answered += float64(len(latencies))
	if len(latencies) > 0 {
		c.tails = append(c.tails, quantile(latencies, 0.99))
	}
	return nil
}

// drive returns the seconds that each right answer took.
func (c *contender) drive(parent context.Context, length time.Duration) ([]float64, error) {
	ctx, cancel := context.WithTimeout(parent, length)
	defer cancel()
	group, ctx := errgroup.WithContext(ctx)
	if c.meanwhile != nil {
		group.Go(func() error { return c.meanwhile(ctx) })
	}
	var shed atomic.Int64
	latencies := make([][]float64, len(c.callers))
	for i, call := range c.callers {
		group.Go(func() error {
			var own []float64
			for more := true; more; more = ctx.Err() == nil {
				began := time.Now()
				switch err := call(); {
				case err == nil:
					own = append(own, time.Since(began).Seconds())
				case errors.Is(err, errShed):
					shed.Add(1)
				default:
					return err
				}
			}
			latencies[i] = own
			return nil
		})
	}
	err := errors.Join(group.Wait(), parent.Err())
	c.shed += float64(shed.Load())
	return slices.Concat(latencies...), err
}

// rate leaves the turns in their order.
func (t *tally) rate() float64 { return median(slices.Clone(t.rates)) }

func (t *tally) cpuEach() float64 { return t.cpu / t.answered }

func (t *tally) String() string {
	text := fmt.Sprintf("%s/s, CPU %s, p99 %s", count(t.rate()), span(t.cpuEach()), span(median(t.tails)))
	if t.shed > 0 {
		text += fmt.Sprintf(", %s %v", count(t.shed), errShed)
	}
	return text
}

// callers makes one caller on each of -connections connections.
func (b *bench) callers(address string, call func(*conn) error) (callers []caller) {
	for range b.connections {
		c := b.connect(address)
		callers = append(callers, func() error { return call(c) })
	}
	return callers
}

func median(samples []float64) float64 { return quantile(samples, 0.5) }

// quantile is by nearest rank, and NaN for no samples. It sorts them.
func quantile(samples []float64, q float64) float64 {
	if len(samples) == 0 {
		return math.NaN()
	}
	slices.Sort(samples)
	return samples[max(int(math.Ceil(q*float64(len(samples))))-1, 0)]
}
