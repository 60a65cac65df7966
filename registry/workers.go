package registry

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry/internal/cache"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// smallEngine is the most worker data that is read whole for a part of it.
const smallEngine = 64 << 10

// selection is the workers that a lookup asks for, as the view has them.
type selection struct {
	boot *view.Boot
	// asker is set for a handshake.
	asker *view.Boot
	key   cache.Key
}

// cacheKey completes the key, which takes too long for the view's lock.
func (s selection) cacheKey() cache.Key {
	if s.asker != nil {
		s.key.Asker = s.asker.SpecDigest()
	}
	return s.key
}

// list returns the selected workers, and for a handshake their duties.
func (s selection) list() ([]*store.WorkerMeta, []plan.Peer, error) {
	if s.asker != nil {
		return s.peers()
	}
	filter, p := s.key.Rank, s.boot.Summary.Parallel
	for _, axis := range [...]struct {
		name       string
		rank, size int
	}{{"dp", filter.DP, p.DP}, {"pp", filter.PP, p.PP}, {"tp", filter.TP, p.TP}, {"pcp", filter.PCP, p.PCP}} {
		if axis.rank >= axis.size {
			return nil, nil, engine.Errorf(engine.CodeInvalid, "%s is %d: want 0 to %d, as parallel.%s of %s is %d",
				axis.name, axis.rank, axis.size-1, axis.name, s.boot.Summary.Name, axis.size)
		}
	}
	fits := func(want, have int) bool { return want == Any || want == have }
	var workers []*store.WorkerMeta
	for _, w := range s.boot.Workers {
		if fits(filter.DP, w.Rank.DP) && fits(filter.PP, w.Rank.PP) && fits(filter.TP, w.Rank.TP) && fits(filter.PCP, w.Rank.PCP) {
			workers = append(workers, w)
		}
	}
	return workers, nil, nil
}

// size is about that of the selection's encoded workers.
func (s selection) size() (bytes int) {
	if s.boot != nil {
		workers, _, _ := s.list() // A refusal has none.
		for _, w := range workers {
			bytes += w.Size
		}
	}
	return bytes
}

// fetch is a key's workers from the cache, or the read that gets them.
type fetch struct {
	key    cache.Key
	cached *cache.EncodedWorkers
	read   *cache.InflightRead
}

// peek returns what the view would answer now, or nothing.
func (r *resolver) peek(find finder) (found selection) {
	r.reader.view.Read(func(s *view.EtcdState) {
		if !s.Health.Unreachable {
			found, _, _ = find(s)
		}
	})
	return found
}

// start gets what peek has found from the cache, or begins to read it.
func (r *resolver) start(found selection) (f fetch) {
	if found.boot == nil {
		return f
	}
	f.key = found.cacheKey()
	f.cached = r.cache.Get(f.key)
	if f.cached == nil {
		f.read = r.startRead(found)
	}
	return f
}

func (r *resolver) startRead(s selection) *cache.InflightRead {
	return r.cache.Load(s.cacheKey(), func() (*cache.EncodedWorkers, error) { return r.load(s) })
}

// workersOf returns a selection's workers from the early fetch, the cache, or else etcd.
func (r *resolver) workersOf(
	ctx context.Context, s selection, f fetch, freshness Freshness, etcdLost <-chan struct{},
) (*cache.EncodedWorkers, error) {
	if key := s.cacheKey(); key != f.key {
		f = fetch{cached: r.cache.Get(key)}
	}
	if f.cached != nil {
		return f.cached, nil
	}
	if freshness.Stale > 0 && r.store.Timeouts.Stale == 0 {
		// A refusal that needs no data is still the better answer.
		if _, _, err := s.list(); err != nil {
			return nil, err
		}
		return nil, freshness.unavailableIfStale(uncertain{store.ErrDataGone})
	}
	read := f.read
	if read == nil {
		read = r.startRead(s)
	}
	var staleTimeout <-chan time.Time
	for {
		select {
		case <-read.Done:
			return read.Workers, read.Err
		case <-etcdLost:
			etcdLost, staleTimeout = nil, time.After(r.store.Timeouts.Stale)
		case <-staleTimeout:
			return nil, errors.New("etcd is unreachable")
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// load joins the stored workers into a JSON list, without decoding them.
func (r *resolver) load(s selection) (*cache.EncodedWorkers, error) {
	workers, peers, err := s.list()
	if err != nil {
		return nil, err
	}
	size, sum := len("[]")+len(s.key.Suffix), sha256.New()
	duties := make([][]byte, len(peers))
	for i, w := range workers {
		sum.Write(w.Digest[:])
		size += w.Size + len(",")
		if peers != nil {
			duties[i] = store.Marshal(peers[i].Duty)
			sum.Write(duties[i])
			size += len(duties[i])
		}
	}
	// The read serves every request that waits for it, and outlives them, so it has a ticket of its own.
	ticket := r.capacity.Ticket(s.boot.Summary.Namespace)
	defer ticket.Done()
	if err := ticket.Grow(size + min(size, 2*store.ReadBytes)); err != nil {
		return nil, err
	}
	out := append(make([]byte, 0, size), '[')
	err = r.readWorkers(s, workers, func(i int, encoded []byte) {
		if i > 0 {
			out = append(out, ',')
		}
		out = append(out, encoded...)
		if peers != nil {
			// The duty's fields join the worker's own object.
			out[len(out)-1] = ','
			out = append(out, duties[i][1:]...)
		}
	})
	if err != nil {
		return nil, err
	}
	out = append(append(out, ']'), s.key.Suffix...)
	return &cache.EncodedWorkers{JSON: out, Digest: store.Digest(sum.Sum(nil)).Short()}, nil
}

// readWorkers takes some workers of a small engine from the cache's entry for all of them. A peer's ranks
// each ask for another part at about the same time, and one read of etcd then serves them all.
func (r *resolver) readWorkers(s selection, workers []*store.WorkerMeta, take func(i int, encoded []byte)) error {
	b, starts := s.boot, []int{len("[")}
	for i := 0; i < len(b.Workers) && starts[i] <= smallEngine; i++ {
		starts = append(starts, starts[i]+b.Workers[i].Size+len(","))
	}
	if len(workers) == 0 || len(workers) == len(b.Workers) || starts[len(starts)-1] > smallEngine {
		return r.readQueued(b.Summary.Namespace, workers, take)
	}
	everyRank := engine.Rank{DP: Any, PP: Any, TP: Any, PCP: Any}
	all := r.startRead(selection{boot: b, key: cache.Key{Group: b.CacheGroup, Rank: everyRank, Suffix: s.key.Suffix}})
	<-all.Done
	if all.Err != nil {
		return all.Err
	}
	for i, w := range workers {
		start := starts[slices.Index(b.Workers, w)]
		take(i, all.Workers.JSON[start:start+w.Size])
	}
	return nil
}

func (r *resolver) readQueued(namespace string, workers []*store.WorkerMeta, take func(i int, encoded []byte)) error {
	waiting, cancel := context.WithTimeout(r.life, r.store.Timeouts.Step)
	defer cancel()
	ticket := r.capacity.Ticket(namespace)
	if err := ticket.Start(waiting, admission.Cost{Pool: admission.EtcdReads}); err != nil {
		return fmt.Errorf("waiting for earlier reads: %w", err)
	}
	defer ticket.Done()
	return r.store.ReadWorkers(r.life, workers, take)
}
