package main

import (
	"bytes"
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
	// registry and etcd, where they take part, give their counters.
	registry *registry
	etcd     *etcd
	// meanwhile, if set, runs during each turn, until its context ends.
	meanwhile func(context.Context) error
	tally
}

// tally is what a contender's turns have added up to.
type tally struct {
	rates, medians, tails []float64
	answered, shed        float64
	spent                 counters
}

type counters struct{ cpu, etcdRequests, hits, misses float64 }

// race gives the contenders turns in rotation, so that a change in the machine's
// speed falls on all alike. A first, short turn opens connections and is dropped.
func (b *bench) race(ctx context.Context, contenders ...*contender) error {
	for round := 0; round <= b.repeats; round++ {
		for _, c := range contenders {
			b.progress.at("round %d of %d, %s", round, b.repeats, c.name)
			length := b.round
			if round == 0 {
				length /= 5
			}
			if err := c.turn(ctx, length); err != nil {
				return err
			}
			if round == 0 {
				c.tally = tally{}
			}
		}
	}
	for _, c := range contenders {
		if c.answered == 0 {
			return fmt.Errorf("%s: every request was %w", c.name, errShed)
		}
		if err := b.profileTurn(ctx, c); err != nil {
			return err
		}
	}
	return nil
}

// profileTurn gives a registry one more turn, for the profiler, which is not counted.
func (b *bench) profileTurn(ctx context.Context, c *contender) error {
	if b.profiles == "" || c.registry == nil {
		return nil
	}
	b.progress.at("profiling %s", c.name)
	spare := *c
	spare.tally = tally{}
	return b.profiled(ctx, c.name, c.registry, func() error { return spare.turn(ctx, 3900*time.Millisecond) })
}

func (c *contender) turn(ctx context.Context, length time.Duration) error {
	var (
		latencies []float64
		elapsed   time.Duration
	)
	spent, err := c.meter(func() (err error) {
		began := time.Now()
		latencies, err = c.drive(ctx, length)
		elapsed = time.Since(began)
		return err
	})
	if err != nil {
		return fmt.Errorf("%s: %w", c.name, err)
	}
	c.answered += float64(len(latencies))
	c.rates = append(c.rates, float64(len(latencies))/elapsed.Seconds())
	if len(latencies) > 0 {
		c.medians, c.tails = append(c.medians, median(latencies)), append(c.tails, quantile(latencies, 0.99))
	}
	c.spent = c.spent.plus(1, spent)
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

// meter returns what the servers spent during work. Reading their metrics costs
// them CPU time, so that is done outside.
func (c *contender) meter(work func() error) (counters, error) {
	var before, after counters
	for _, step := range []func() error{
		func() error { return c.readMetrics(&before) }, func() error { return c.readCPU(&before) },
		work,
		func() error { return c.readCPU(&after) }, func() error { return c.readMetrics(&after) },
	} {
		if err := step(); err != nil {
			return counters{}, err
		}
	}
	return after.plus(-1, before), nil
}

func (c *contender) readCPU(into *counters) error {
	for _, server := range c.servers {
		u, err := server.usage()
		if err != nil {
			return err
		}
		into.cpu += u.cpu.Seconds()
	}
	return nil
}

func (c *contender) readMetrics(into *counters) (err error) {
	if c.registry != nil {
		s, err := c.registry.status()
		if err != nil {
			return err
		}
		into.hits, into.misses = float64(s.Cache.Hits), float64(s.Cache.Misses)
	}
	if c.etcd != nil {
		into.etcdRequests, _, err = c.etcd.traffic()
	}
	return err
}

func (a counters) plus(sign float64, b counters) counters {
	return counters{a.cpu + sign*b.cpu, a.etcdRequests + sign*b.etcdRequests, a.hits + sign*b.hits, a.misses + sign*b.misses}
}

func (t *tally) rate() float64 { return median(t.rates) }

func (t *tally) cpuEach() float64 { return t.spent.cpu / t.answered }

func (t *tally) hitRate() float64 { return t.spent.hits / (t.spent.hits + t.spent.misses) }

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

// repeaters send one request again and again, and want exactly one answer.
func (b *bench) repeaters(address string, request, want []byte) []caller {
	return b.callers(address, func(c *conn) error {
		got, err := c.ask(request)
		if err != nil {
			return err
		}
		return same(got, want)
	})
}

func same(got, want []byte) error {
	if !bytes.Equal(got, want) {
		return fmt.Errorf("wrong answer: want %d bytes, %.100s; got %d, %.100s", len(want), want, len(got), got)
	}
	return nil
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
