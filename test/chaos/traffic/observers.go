package traffic

import (
	"context"
	"math/rand/v2"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/test/chaos/history"
)

type readKind int

const (
	lookup readKind = iota
	cachedLookup
	summary
)

func (t *Traffic) keepReading(r replica, random *rand.Rand) {
	kinds := []readKind{lookup, lookup, lookup, lookup, summary, summary, cachedLookup}
	pace := time.NewTicker(readInterval)
	defer pace.Stop()
	for ; t.ctx.Err() == nil; <-pace.C {
		s, kind, pin := t.slots[random.IntN(len(t.slots))], kinds[random.IntN(len(kinds))], ""
		if number := int(s.boot.Load()) - random.IntN(2); number > 0 && kind != summary && random.IntN(4) == 0 {
			pin = bootID(s.index, number)
		}
		t.read(r, s.name, kind, pin)
	}
}

func (t *Traffic) read(r replica, name string, kind readKind, pin string) history.Op {
	op := history.Op{Kind: history.Read, Engine: name, Via: r.name, Boot: bootNumber(pin), Cached: kind == cachedLookup, Call: t.log.Now()}
	c := r.direct
	if op.Cached {
		c = c.Cached()
	}
	var (
		found     *engine.Lookup
		described *engine.Summary
		freshness client.Freshness
		err       error
	)
	if kind == summary {
		described, freshness, err = c.Get(t.ctx, name)
	} else {
		found, freshness, err = c.Lookup(t.ctx, client.LookupQuery{Name: name, Conditions: client.Conditions{BootID: pin}})
	}
	op.Stale, op.Settled = freshness.Stale, freshness.Settled
	switch {
	case err != nil:
		op.Code, op.Seen = observeRefusal(err)
	case found != nil:
		op.Seen = observeLookup(found)
	default:
		op.Seen = observe(described)
	}
	t.log.Add(op)
	return op
}

func (t *Traffic) watch(name string, c *client.Client) {
	made := make(chan struct{})
	defer close(made)
	var table *client.Table
	table = c.NewTable(client.TableOptions{OnChange: func(s engine.Summary) {
		<-made
		entries, status := table.Engines()
		t.log.Add(history.Op{Kind: history.Notice, Engine: s.Name, Via: name, Seen: observe(&s), Settled: status.Settled, Entries: len(entries)})
	}})
	t.tables[name] = table
}

// Pause lets the engines finish what they are doing, and holds them until resume.
// If they have not finished when ctx ends, the traffic is over.
func (t *Traffic) Pause(ctx context.Context) (resume func()) {
	defer context.AfterFunc(ctx, t.stop)()
	t.gate.Lock()
	return t.gate.Unlock
}

// Survey asks every replica and every table about every engine. Call it during a Pause.
func (t *Traffic) Survey() history.Survey {
	survey := history.Survey{
		Truth: map[string][]history.Stamp{}, ReplacedStillRunning: int(t.processes.Load()),
		Replicas: map[string]map[string]history.Observation{}, Tables: map[string]map[string]history.Observation{},
	}
	for _, s := range t.slots {
		for _, p := range s.ranks {
			survey.Truth[s.name] = append(survey.Truth[s.name], p.stamp)
			if p.Err() == nil {
				survey.ReplacedStillRunning--
			}
		}
	}
	for _, r := range t.replicas {
		view, settled := map[string]history.Observation{}, true
		for _, s := range t.slots {
			op := t.read(r, s.name, lookup, "")
			view[s.name], settled = op.Seen, settled && op.Settled
		}
		survey.Replicas[r.name] = view
		if !settled {
			survey.Unsettled = append(survey.Unsettled, r.name)
		}
	}
	for name, table := range t.tables {
		view := map[string]history.Observation{}
		entries, status := table.Engines()
		for i := range entries {
			view[entries[i].Name] = observe(&entries[i])
		}
		survey.Tables[name] = view
		if !status.Settled {
			survey.Unsettled = append(survey.Unsettled, name)
		}
	}
	return survey
}
