package main

import (
	"fmt"
	"math/rand/v2"
	"sync/atomic"
)

// lookupSet has a ready-made lookup for each worker of some engines.
type lookupSet struct {
	requests [][]byte
	// lives has each engine's last boot that was acknowledged.
	lives []atomic.Int64
}

// newLookupSet takes the first n engines.
func newLookupSet(r *registry, n int) *lookupSet {
	s := &lookupSet{lives: make([]atomic.Int64, n)}
	for i := range n {
		for tp := range engineWorkers {
			s.requests = append(s.requests, r.get(fmt.Sprintf("/engines/%s/workers?tp=%d", boot{engine: i}.name(), tp)))
		}
	}
	return s
}

// current is read before a request is sent: an older boot in the answer breaks
// the promise that a new boot wins at once.
func (s *lookupSet) current(key int) boot {
	i := key / engineWorkers
	return boot{i, int(s.lives[i].Load())}
}

func (s *lookupSet) anyKey() int { return rand.N(len(s.requests)) }

func (s *lookupSet) lookUpAny(c *conn) error {
	key := s.anyKey()
	want := s.current(key)
	body, err := c.ask(s.requests[key])
	if err != nil {
		return err
	}
	return want.check(body, 1)
}

// fetchSome has fetch get as many random engines as a node uses, and checks each.
func (s *lookupSet) fetchSome(fetch func(engines []int) ([][]byte, error)) error {
	engines := rand.Perm(len(s.lives))[:peersInUse]
	want := make([]boot, len(engines))
	for i, e := range engines {
		want[i] = s.current(e * engineWorkers)
	}
	results, err := fetch(engines)
	for i := 0; err == nil && i < len(want); i++ {
		err = want[i].checkWorkers(results[i], engineWorkers)
	}
	return err
}
