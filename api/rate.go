package api

import (
	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	"github.com/kvregistry/kvregistry/engine"
)

// writeRates limits each namespace's writes. Renewals and releases are exempt.
type writeRates struct {
	perSecond int
	buckets   *lru.Cache[string, *rate.Limiter]
}

func newWriteRates(perSecond int) *writeRates {
	buckets, _ := lru.New[string, *rate.Limiter](4096) // The size is positive.
	return &writeRates{perSecond, buckets}
}

func (w *writeRates) take(namespace string) error {
	bucket, ok := w.buckets.Get(namespace)
	if !ok {
		bucket = rate.NewLimiter(rate.Limit(w.perSecond), 2*w.perSecond)
		if earlier, raced, _ := w.buckets.PeekOrAdd(namespace, bucket); raced {
			bucket = earlier
		}
	}
	if !bucket.Allow() {
		return engine.Errorf(engine.CodeRateLimited, "namespace %s is over its limit of %d writes a second (--max-write-rate): try again", namespace, w.perSecond)
	}
	return nil
}
