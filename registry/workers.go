package registry

import (
	"context"
	"crypto/sha256"
	"errors"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry/internal/cache"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// What stands around the workers in a lookup's JSON. The end is cached with
// them, as after a large write it would cost a system call of its own.
const workersStart, workersEnd = `,"workers":[`, "]}\n"

var lookupStart = []byte(`{"engine":`)

// selection is the workers that a lookup asks for, as the view has them.
type selection struct {
	boot *view.Boot
	// asker is set for a handshake.
	asker *view.Boot
	key   cache.Key
}

func (s selection) reply(w *cache.EncodedWorkers) Workers {
	return Workers{JSON: [3][]byte{lookupStart, s.boot.JSON(), w.JSON}, Digest: s.boot.Digest() + w.Digest}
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
			return nil, nil, engine.Errorf(engine.CodeInvalid, "%s is %d: want 0 to %d, as parallel.%s of %s is %d", axis.name, axis.rank, axis.size-1, axis.name, s.boot.Summary.Name, axis.size)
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

// workersOf returns a selection's workers from the cache, or else from etcd.
func (r *resolver) workersOf(ctx context.Context, s selection, freshness Freshness, etcdLost <-chan struct{}) (*cache.EncodedWorkers, error) {
	if s.asker != nil {
		s.key.Asker = s.asker.SpecDigest()
	}
	if cached := r.cache.Get(s.key); cached != nil {
		return cached, nil
	}
	if freshness.Stale > 0 {
		// A refusal that needs no data is still the better answer.
		if _, _, err := s.list(); err != nil {
			return nil, err
		}
		return nil, freshness.unavailableIfStale(uncertain{store.ErrDataGone})
	}
	missed := s // A copy, so that only a miss moves it to the heap.
	read := r.cache.Load(s.key, func() (*cache.EncodedWorkers, error) { return r.load(missed) })
	select {
	case <-read.Done:
		return read.Workers, read.Err
	case <-etcdLost:
		return nil, errors.New("etcd is unreachable")
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// load joins the stored workers into a JSON list, without decoding them.
func (r *resolver) load(s selection) (*cache.EncodedWorkers, error) {
	workers, peers, err := s.list()
	if err != nil {
		return nil, err
	}
	size, sum := len(workersStart+workersEnd), sha256.New()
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
	claim := r.memory.Claim(s.boot.Summary.Namespace)
	defer claim.Release()
	if err := claim.Add(int64(size + min(size, 2*store.ReadBytes))); err != nil {
		return nil, err
	}
	out := append(make([]byte, 0, size), workersStart...)
	err = r.store.ReadWorkers(r.life, workers, func(i int, encoded []byte) {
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
	return &cache.EncodedWorkers{JSON: append(out, workersEnd...), Digest: store.Digest(sum.Sum(nil)).Short()}, nil
}
