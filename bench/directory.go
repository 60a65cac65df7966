package main

import (
	"fmt"
	"math/rand/v2"
	"sync/atomic"
)

// directory has a ready-made lookup for each worker of some engines.
type directory struct {
	engines  []int
	requests [][]byte
	// lives has each engine's last boot that was acknowledged.
	lives []atomic.Int64
}

// newDirectory takes n engines, each stride after the last.
func newDirectory(r *registry, n, stride int) *directory {
	d := &directory{lives: make([]atomic.Int64, n)}
	for i := range n {
		d.engines = append(d.engines, i*stride)
		for tp := range engineWorkers {
			d.requests = append(d.requests, r.get(fmt.Sprintf("/engines/%s/workers?tp=%d", boot{engine: i * stride}.name(), tp)))
		}
	}
	return d
}

// current is read before a request is sent: an older boot in the answer breaks
// the promise that a new boot wins at once.
func (d *directory) current(key int) boot {
	i := key / engineWorkers
	return boot{d.engines[i], int(d.lives[i].Load())}
}

func (d *directory) anyKey() int { return rand.N(len(d.requests)) }

func (d *directory) lookUpAny(c *conn) error {
	key := d.anyKey()
	want := d.current(key)
	body, err := c.ask(d.requests[key])
	if err != nil {
		return err
	}
	return want.check(body, 1)
}
