package admission

import (
	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	"github.com/kvregistry/kvregistry/engine"
)

// Rates limits how often each namespace may write.
type Rates struct {
	perSecond int
	buckets   *lru.Cache[string, *rate.Limiter]
}

// NewRates allows perSecond writes, and twice as many at once.
func NewRates(perSecond int) *Rates {
	buckets, _ := lru.New[string, *rate.Limiter](4096) // The size is positive.
	return &Rates{perSecond, buckets}
}

// Take counts a write, or returns CodeRateLimited.
func (w *Rates) Take(namespace string) error {
	bucket, ok := w.buckets.Get(namespace)
	if !ok {
		bucket = rate.NewLimiter(rate.Limit(w.perSecond), 2*w.perSecond)
		if earlier, raced, _ := w.buckets.PeekOrAdd(namespace, bucket); raced {
			bucket = earlier
		}
	}
	if !bucket.Allow() {
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitWriteRate,
			"namespace %s is over its limit of %d writes a second: try again, or raise the limit", namespace, w.perSecond)
	}
	return nil
}
