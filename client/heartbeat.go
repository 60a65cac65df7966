package client

import (
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// interval is the longest time between renewals.
func (r *Registration) interval() time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return engine.RenewalInterval(r.ttl)
}

// renewed acts on the answer to a renewal that was sent after so many publications.
func (r *Registration) renewed(answer reply, publishes int) {
	renewed, _, err := decode[engine.Renewed](answer)
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.ctx.Err() != nil, publishes != r.publishes: // Closed, or a publication has made the answer out of date.
	case engine.CodeOf(err) == engine.CodeLeaseNotFound:
		if !r.dirty {
			r.report(err)
			r.markDirty()
		}
	case err != nil:
		r.report(err)
	case r.dirty && renewed.Seq <= r.wanted.Seq: // keepPublished is already sending the newer data.
	case renewed.Seq == r.wanted.Seq:
		r.status.DrainingSince = renewed.DrainingSince
		r.wanted.Drain, r.wanted.Cordon = renewed.Drain, renewed.Cordon
		r.report(nil)
	default:
		// The registry ignores a lower seq than it has, which happens when a
		// process starts over with the same lease.
		if renewed.Seq > r.wanted.Seq {
			r.wanted.Seq = renewed.Seq + 1
		}
		r.markDirty()
	}
}

func (r *Registration) keepPublished() {
	for {
		select {
		case <-r.Done():
			return
		case <-r.wake:
		}
		for failures := 0; ; failures++ {
			retryAfter, again := r.publish()
			if !again {
				break
			}
			if !retry.Sleep(r.ctx, max(backoff(failures, r.interval()), retryAfter)) {
				return
			}
		}
	}
}

// publish sends what is wanted, if it still has to be sent.
func (r *Registration) publish() (retryAfter time.Duration, again bool) {
	r.mu.Lock()
	sent, dirty := r.wanted, r.dirty
	r.mu.Unlock()
	if !dirty {
		return 0, false
	}
	sent.AgeMS = max(time.Since(r.born).Milliseconds(), 1)
	answer := r.client.do(r.ctx, r.client.publication(r.name, &sent))
	registered, _, err := decode[engine.Registered](answer)

	r.mu.Lock()
	defer r.mu.Unlock()
	switch code := engine.CodeOf(err); {
	case r.ctx.Err() != nil:
	case err == nil:
		r.acknowledge(sent, registered)
	case (code == engine.CodeInvalid || code == engine.CodeTooLarge) && r.accepted != nil && !sameSlice(sent.Workers, r.accepted.Workers):
		r.revert(sent, err)
	case code == engine.CodeSuperseded, code == engine.CodeDown:
		r.end(err)
	// What the registry once took can be refused later, as when its namespace has filled up
	// meanwhile. That passes, so only a boot that it has never taken gives up.
	case refusesContent(code) && (r.accepted == nil || r.accepted.Provisional && !sent.Provisional):
		r.end(err)
	default:
		r.report(err)
		return answer.retryAfter, true
	}
	return 0, false
}

func refusesContent(code engine.Code) bool {
	return code == engine.CodeSpecConflict || code == engine.CodeInvalid || code == engine.CodeTooLarge
}

// sameSlice tells one call of SetWorkers from another, as each makes its own copy.
func sameSlice(a, b []engine.Worker) bool {
	return len(a) == len(b) && (len(a) == 0 || &a[0] == &b[0])
}

// The methods below need r.mu.

func (r *Registration) acknowledge(sent engine.Registration, registered *engine.Registered) {
	// The reply may describe a successor. Republishing with its generation would take the name back from it.
	if registered.Engine.BootID == r.bootID {
		r.wanted.Generation = max(r.wanted.Generation, registered.Engine.Generation)
		r.wanted.Drain, r.wanted.Cordon = registered.Engine.Drain, registered.Engine.Cordon
	}
	r.accepted, r.dirty = &sent, sent.Seq != r.wanted.Seq
	r.publishes++
	r.ttl = time.Duration(max(registered.TTLSeconds, engine.MinTTL)) * time.Second
	r.status.Engine, r.status.DrainingSince = registered.Engine, registered.Engine.DrainingSince()
	r.report(nil)
}

// revert goes back to the workers that the registry last took. Ready is kept,
// since it cannot be the cause.
func (r *Registration) revert(sent engine.Registration, err error) {
	r.log.Warn("the registry refused an update; keeping the earlier workers", "error", err)
	r.refused, r.refusal = sent.Workers, err
	if sameSlice(sent.Workers, r.wanted.Workers) {
		r.wanted.Workers = r.accepted.Workers
		r.wanted.Seq++
	}
	r.markDirty()
	r.notify()
}

func (r *Registration) markDirty() {
	r.dirty = true
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

// report sets the status. It logs only changes, so that an outage takes two lines.
func (r *Registration) report(err error) {
	switch was := r.status.Err; {
	case err != nil && (was == nil || engine.CodeOf(err) != engine.CodeOf(was)):
		r.log.Warn("the lease is not confirmed; retrying", "error", err)
	case err == nil && was != nil:
		r.log.Info("the lease is held")
	}
	r.status.Held, r.status.Err = err == nil, err
	r.notify()
}

func (r *Registration) notify() {
	close(r.changed)
	r.changed = make(chan struct{})
}
