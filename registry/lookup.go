package registry

import (
	"context"
	"crypto/sha256"
	"errors"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// Any stands for all the ranks on one axis, or for none given.
const Any = -1

// What stands around a reply's summary and workers. The end is part of the
// cached page, as after a large write it would cost a system call of its own.
const pageStart, pageEnd = `,"workers":[`, "]}\n"

var replyStart = []byte(`{"engine":`)

// Terms are the conditions of a lookup.
type Terms struct {
	Consistency Consistency
	// BootID and Version, if given, pin the engine that is looked up.
	BootID, Version string
	// Wait is how long to block while the engine is unknown, down or incomplete.
	Wait time.Duration
}

// Reply is one boot at one version. Its bytes are shared.
type Reply struct {
	Trust
	// Body is the JSON, in pieces that are written one after the other.
	Body [3][]byte
	ETag string
}

// target is what a lookup has found in the view.
type target struct {
	boot *Boot
	// asker is set for a handshake.
	asker *Boot
	key   cacheKey
}

// finder runs under the view's read lock. With a refusal that time may lift,
// it returns the topic to wait on.
type finder func(*view) (target, topic, error)

// Lookup returns an engine's workers, filtered on each axis that is not Any.
// Its refusals are CodeNotFound, CodeSuperseded, CodeDown, CodeIncomplete and
// CodeVersionChanged. The reply's Trust is set with a refusal too.
func (r *Registry) Lookup(ctx context.Context, namespace, name string, filter engine.Rank, terms Terms) (Reply, error) {
	at := ref{namespace, name}
	return r.resolve(ctx, terms, func(v *view) (target, topic, error) {
		b := v.boot(at)
		if waitable, err := terms.check(at, b); err != nil {
			return target{}, topicIf(waitable, topic{ref: at}), err
		}
		return target{boot: b, key: cacheKey{shelf: b.shelf, rank: filter}}, topic{ref: at}, nil
	})
}

func topicIf(waitable bool, t topic) topic {
	if waitable {
		return t
	}
	return topic{}
}

func (t *Terms) check(at ref, b *Boot) (waitable bool, err error) {
	if err := pinned(at, b, t.BootID); err != nil {
		return b == nil, err
	}
	switch s := &b.Summary; {
	case s.State == engine.Down:
		// A boot that has ended for good cannot come back to a caller who pinned it.
		return t.BootID == "" || s.Reason == engine.ReasonExpired, down(b)
	case s.State == engine.Incomplete:
		return true, notHeld{incomplete(b)}
	case s.Workerless:
		return false, engine.Errorf(engine.CodeNotFound, "%s is workerless: it can be routed to, but publishes no workers", s.Name)
	case t.Version != "" && t.Version != s.Version:
		return false, notHeld{engine.Errorf(engine.CodeVersionChanged, "version is %q, but %s is now at %q: its memory was registered again, so drop it and look it up anew", t.Version, s.Name, s.Version)}
	}
	return false, nil
}

// resolve finds a target, waiting if it may, and gets its page.
func (r *Registry) resolve(ctx context.Context, terms Terms, find finder) (Reply, error) {
	var (
		deadline time.Time
		// vanished is a boot whose data has left etcd: its end is about to reach the view.
		vanished *Boot
	)
	if terms.Wait > 0 {
		deadline = time.Now().Add(terms.Wait)
	}
	for consistency := terms.Consistency; ; {
		var (
			t    target
			gone chan struct{}
			wait *gathering
		)
		trust, err := r.read(consistency, func(v *view) (err error) {
			var on topic
			if t, on, err = find(v); err == nil && t.boot == vanished {
				err = engine.Errorf(engine.CodeUnavailable, "the workers of %s have just left etcd: try again", vanished.Summary.Name)
			}
			if gone = v.health.gone; err != nil && on != (topic{}) && time.Now().Before(deadline) {
				var full error
				if wait, full = v.waits.join(on, r.opts.Waits); full != nil {
					return full
				}
			}
			return err
		})
		if wait != nil {
			if err := r.await(ctx, wait, deadline); err != nil {
				return Reply{Trust: trust}, err
			}
			if trust.Stale == 0 {
				consistency = Cached // The view has only moved on since it was fresh.
			}
			continue
		}
		if err != nil {
			// A replica that merely lags must not call a newer pin superseded.
			if _, unsure := errors.AsType[notHeld](err); unsure && terms.Consistency == Cached && (terms.BootID != "" || terms.Version != "") {
				terms.Consistency, consistency = Fresh, Fresh
				continue
			}
			return Reply{Trust: trust}, err
		}
		p, err := r.page(ctx, t, trust, gone)
		if errors.Is(err, errBulkGone) {
			if vanished == nil && time.Until(deadline) < roundTimeout {
				deadline = time.Now().Add(roundTimeout)
			}
			vanished = t.boot
			continue
		}
		if err != nil {
			return Reply{Trust: trust}, refusal(err)
		}
		return Reply{Trust: trust, Body: [3][]byte{replyStart, t.boot.JSON, p.json}, ETag: `"` + t.boot.tag + p.tag + `"`}, nil
	}
}

// await returns when the topic changes or the deadline passes.
func (r *Registry) await(ctx context.Context, g *gathering, deadline time.Time) error {
	defer r.view.waits.leave(g)
	select {
	case <-g.changed:
	case <-time.After(time.Until(deadline)):
	case <-ctx.Done():
		return engine.Errorf(engine.CodeUnavailable, "the wait was cut short (%v): ask again, or ask another replica", context.Cause(ctx))
	}
	return nil
}

// page returns the target's workers from the cache, or else from etcd.
func (r *Registry) page(ctx context.Context, t target, trust Trust, gone chan struct{}) (*page, error) {
	p, f, first := r.cache.get(t.key, trust.Stale == 0)
	if p != nil {
		return p, nil
	}
	if trust.Stale > 0 {
		// A refusal that needs no data is still the better answer.
		_, _, err := t.choose()
		if err == nil {
			err = trust.doubt(notHeld{errBulkGone})
		}
		return nil, err
	}
	if first {
		// The read outlives its first caller, since others may be waiting for it.
		go func() {
			f.page, f.err = r.load(t)
			r.cache.finish(t.key, f)
		}()
	}
	select {
	case <-f.done:
		return f.page, f.err
	case <-gone:
		return nil, errors.New(whyAway)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// choose returns the target's members, and for a handshake their duties.
func (t target) choose() ([]*member, []plan.Peer, error) {
	if t.asker != nil {
		return t.share()
	}
	filter, p := t.key.rank, t.boot.Summary.Parallel
	for _, axis := range [...]struct {
		name       string
		rank, size int
	}{{"dp", filter.DP, p.DP}, {"pp", filter.PP, p.PP}, {"tp", filter.TP, p.TP}, {"pcp", filter.PCP, p.PCP}} {
		if axis.rank >= axis.size {
			return nil, nil, engine.Errorf(engine.CodeInvalid, "%s is %d: want 0 to %d, as parallel.%s of %s is %d", axis.name, axis.rank, axis.size-1, axis.name, t.boot.Summary.Name, axis.size)
		}
	}
	fits := func(want, have int) bool { return want == Any || want == have }
	var members []*member
	for _, m := range t.boot.members {
		if fits(filter.DP, m.Rank.DP) && fits(filter.PP, m.Rank.PP) && fits(filter.TP, m.Rank.TP) && fits(filter.PCP, m.Rank.PCP) {
			members = append(members, m)
		}
	}
	return members, nil, nil
}

// load splices stored workers into a page, without decoding them.
func (r *Registry) load(t target) (*page, error) {
	members, peers, err := t.choose()
	if err != nil {
		return nil, err
	}
	size, sum := len(pageStart+pageEnd), sha256.New()
	duties := make([][]byte, len(peers))
	for i, m := range members {
		sum.Write(m.Digest[:])
		if size += m.Size + len(","); peers != nil {
			duties[i] = marshal(peers[i].Duty)
			sum.Write(duties[i])
			size += len(duties[i])
		}
	}
	claim := int64(size + min(size, 2*readBytes))
	if err := r.Reserve(0, claim); err != nil {
		return nil, err
	}
	defer r.Unreserve(claim)
	out := append(make([]byte, 0, size), pageStart...)
	err = r.store.readWorkers(r.life, members, func(i int, worker []byte) {
		if i > 0 {
			out = append(out, ',')
		}
		if out = append(out, worker...); peers != nil {
			out[len(out)-1] = ','
			out = append(out, duties[i][1:]...)
		}
	})
	if err != nil {
		return nil, err
	}
	out = append(out, pageEnd...)
	return &page{json: out, tag: digest(sum.Sum(nil)).short()}, nil
}
