package cache_test

import (
	"errors"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/cache"
)

func key(g *cache.Group, tp int) cache.Key { return cache.Key{Group: g, Rank: engine.Rank{TP: tp}} }

func sized(bytes int) func() (*cache.EncodedWorkers, error) {
	return func() (*cache.EncodedWorkers, error) { return &cache.EncodedWorkers{JSON: make([]byte, bytes)}, nil }
}

func TestTheLeastRecentlyUsedGoesAtEitherBound(t *testing.T) {
	for name, c := range map[string]*cache.Cache{"entries": cache.New(2, 1<<20), "bytes": cache.New(100, 25000)} {
		g := new(cache.Group)
		<-c.Load(key(g, 0), sized(10000)).Done
		<-c.Load(key(g, 1), sized(10000)).Done
		c.Get(key(g, 0))
		<-c.Load(key(g, 2), sized(10000)).Done
		<-c.Load(key(g, 3), sized(2<<20)).Done // too large to keep, so it pushes nothing out
		for tp, want := range []bool{true, false, true, false} {
			if held := c.Get(key(g, tp)) != nil; held != want {
				t.Errorf("by %s: entry %d is held: %v", name, tp, held)
			}
		}
	}
}

func TestMissesShareOneReadAndAFailureIsNotKept(t *testing.T) {
	c, k, release := cache.New(10, 1<<20), key(new(cache.Group), 0), make(chan struct{})
	first := c.Load(k, func() (*cache.EncodedWorkers, error) { <-release; return nil, errors.New("no etcd") })
	second := c.Load(k, sized(1))
	close(release)
	<-second.Done
	if first != second || second.Err == nil || c.Get(k) != nil {
		t.Fatalf("the second miss got %+v", second)
	}
	<-c.Load(k, sized(1)).Done
	late := c.Load(k, sized(2))
	<-late.Done
	if len(late.Workers.JSON) != 1 {
		t.Error("a miss that came just before the entry read it again")
	}
}

func TestADroppedGroupLeavesNothingEvenOfAReadInFlight(t *testing.T) {
	c, ended, other, release := cache.New(10, 1<<20), new(cache.Group), new(cache.Group), make(chan struct{})
	<-c.Load(key(other, 0), sized(100)).Done
	want := c.Status()
	<-c.Load(key(ended, 0), sized(100)).Done
	slow := c.Load(key(ended, 1), func() (*cache.EncodedWorkers, error) { <-release; return sized(100)() })
	c.Drop(ended)
	close(release)
	<-slow.Done
	if got := c.Status(); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
