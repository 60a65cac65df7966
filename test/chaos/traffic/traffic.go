// Package traffic is the fleet of a fault run: engines that restart, an
// operator, readers and watchers, all on the real client and all recorded.
package traffic

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/test/chaos/history"
)

const (
	steadyEngines     = 4
	restartingEngines = 6
	readersPerReplica = 6
	readInterval      = 50 * time.Millisecond
	requestTimeout    = 2 * time.Second
)

// Traffic runs until Close.
type Traffic struct {
	log      *history.Log
	replicas []replica
	slots    []*slot
	tables   map[string]*client.Table
	owners   sync.Map
	// gate is held for reading while an engine changes.
	gate sync.RWMutex
	// processes counts the registrations that have not stopped.
	processes atomic.Int64

	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
}

type replica struct {
	name     string
	recorder *recorder
	// direct and recorded talk to this replica alone.
	direct, recorded *client.Client
}

// Start begins the traffic on the replicas at the given URLs.
func Start(urls []string, seed uint64, log *history.Log) *Traffic {
	t := &Traffic{log: log, tables: map[string]*client.Table{}}
	t.ctx, t.stop = context.WithCancel(context.Background())
	streams := uint64(0)
	random := func() *rand.Rand { streams++; return rand.New(rand.NewPCG(seed, streams)) }
	for i, url := range urls {
		name := fmt.Sprint("replica-", i)
		recorder := newRecorder(name, url, log, &t.owners)
		t.replicas = append(t.replicas, replica{name: name, recorder: recorder, direct: connect(url), recorded: connect(recorder.URL)})
	}
	for i := range steadyEngines + restartingEngines {
		s := &slot{Traffic: t, index: i, name: fmt.Sprint(history.SteadyPrefix, i), random: random()}
		if i >= steadyEngines {
			s.name = fmt.Sprint("restarting-", i-steadyEngines)
		}
		t.slots = append(t.slots, s)
		t.gate.RLock()
		t.running.Go(func() { s.run(i < steadyEngines) })
	}
	for _, r := range t.replicas {
		for range readersPerReplica {
			random := random()
			t.running.Go(func() { t.keepReading(r, random) })
		}
		t.watch("watcher of "+r.name, r.direct)
	}
	t.watch("watcher that fails over", connect(urls...))
	return t
}

func connect(urls ...string) *client.Client {
	c, err := client.New(client.Options{Servers: urls, Namespace: "default", Timeout: requestTimeout})
	if err != nil {
		panic(err) // The URLs are the harness's own.
	}
	return c
}

// recorderURLs lists every replica's recorder, from the given one on.
func (t *Traffic) recorderURLs(first int) []string {
	var urls []string
	for _, r := range slices.Concat(t.replicas[first:], t.replicas[:first]) {
		urls = append(urls, r.recorder.URL)
	}
	return urls
}

// LoseReplies makes one replica's answers to the engines vanish, or arrive again.
func (t *Traffic) LoseReplies(replica int, lose bool) {
	t.replicas[replica].recorder.loseReplies.Store(lose)
}

// Close stops all traffic.
func (t *Traffic) Close() {
	t.stop()
	t.running.Wait()
	for _, table := range t.tables {
		table.Close()
	}
	for _, r := range t.replicas {
		r.direct.Close()
		r.recorded.Close()
		r.recorder.close()
	}
}
