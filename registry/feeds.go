package registry

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/diagnose"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// MaxFeeds is how many feeds a namespace may have. Lost ones make room for new ones.
const MaxFeeds = 256

// feedLease differs from the lease of a worker with the same secret, so that a router's token cannot touch that.
func feedLease(namespace, secret string) lease.ID { return lease.Derive(namespace, "feed/"+secret) }

// ReportFeed stores a feed's report under its lease, and renews that. Only who knows the secret can change
// the report, and one that says nothing new writes nothing. Its refusals are CodeInvalid and those of the limits.
func (r *Registry) ReportFeed(ctx context.Context, namespace, secret string, report engine.FeedReport, by Caller) (engine.Feed, error) {
	if err := report.Normalize(); err != nil {
		return engine.Feed{}, err
	}
	if err := engine.CheckName("the namespace", namespace); err != nil {
		return engine.Feed{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, r.store.Timeouts.Urgent)
	defer cancel()
	p := &pendingReport{
		namespace: namespace, id: feedLease(namespace, secret), report: report, encoded: store.Marshal(&report), by: by.Name,
		opts: &r.opts, committer: r.committer,
	}
	// A feed that has no room gets no lease at etcd either.
	if _, err := r.reader.read(Fresh, func(s *view.EtcdState) error { return p.checkRoom(s) }); err != nil {
		return engine.Feed{}, err
	}
	_, err := r.store.Leases.Grant(ctx, p.id, report.TTLSeconds)
	if err == nil {
		err = r.committer.swap(ctx, store.FeedsOf(namespace), p.decide)
	}
	if err != nil {
		return engine.Feed{}, store.Refusal(err)
	}
	return describeFeed(namespace, p.stored, true), nil
}

// pendingReport is one call of ReportFeed.
type pendingReport struct {
	namespace, by string
	id            lease.ID
	report        engine.FeedReport
	encoded       []byte
	opts          *Options
	committer     *committer
	// stored is the record that the last decision leaves.
	stored *store.FeedRecord
}

func (p *pendingReport) decide(s *view.EtcdState, _ *view.Entry) (*store.Change, error) {
	feeds, now := s.Feeds[p.namespace], store.Now()
	old := feeds.Records[p.id]
	next := &store.FeedRecord{ID: p.id, Report: p.report, By: p.by, StartedAt: now, ChangedAt: now}
	if old != nil {
		next.StartedAt = old.StartedAt
		if bytes.Equal(store.Marshal(&old.Report), p.encoded) {
			next.ChangedAt = old.ChangedAt
			if feeds.Leased[p.id] {
				p.stored = old
				return nil, nil
			}
		}
	}
	if err := p.checkRoom(s); err != nil {
		return nil, err
	}
	if err := p.committer.charge(p.namespace, int64(len(p.encoded))); err != nil {
		return nil, err
	}
	// A new feed goes on from the last one of its router, so that a restart repeats no event.
	change, before := &store.FeedChange{Put: next}, old
	for _, other := range feeds.InOrder() {
		if old == nil && other.SharesJobWith(next) {
			before = other
			if !feeds.Leased[other.ID] && len(change.Forget) == 0 {
				change.Forget = []lease.ID{other.ID}
			}
		}
	}
	if old == nil && len(change.Forget) == 0 && len(feeds.Records) >= MaxFeeds {
		change.Forget = []lease.ID{firstLost(feeds).ID}
	}
	if diagnose.IsFaulty(&p.report) {
		next.FaultAt = now
		if before != nil && (before.Report.Error == "") == (p.report.Error == "") {
			next.FaultAt = cmp.Or(before.FaultAt, now)
		}
	}
	p.stored = next
	return &store.Change{Feeds: change, Events: feedEvents(s, p.namespace, before, next)}, nil
}

func (p *pendingReport) checkRoom(s *view.EtcdState) error {
	feeds := s.Feeds[p.namespace]
	held, more := feeds.Bytes, view.RecordBytes(int64(len(p.encoded)))
	if n := s.Namespaces[p.namespace]; n != nil {
		held += n.ViewBytes
	}
	switch old := feeds.Records[p.id]; {
	case old != nil:
		more -= view.RecordBytes(old.Size)
	case len(feeds.Records) >= MaxFeeds && firstLost(feeds) == nil:
		return engine.Errorf(engine.CodeRateLimited, "namespace %s has %d feeds that report, which is the most: stop one", p.namespace, MaxFeeds)
	case len(feeds.Records) == 0 && len(s.Feeds) >= p.opts.MaxNamespaces:
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitNamespaces,
			"%d namespaces have feeds, which is the limit: stop or forget some, or raise the limit", len(s.Feeds))
	}
	if more > 0 && !admission.Fits(held, more, p.opts.MaxViewBytes-s.ViewBytes) {
		return engine.OverLimit(engine.CodeRateLimited, engine.LimitViewBytes, "the engines and feeds of namespace %s take about "+
			"%d bytes of memory, which is its share of the limit of %d: stop some, or raise the limit", p.namespace, held, p.opts.MaxViewBytes)
	}
	return nil
}

// firstLost returns the feed that has been lost for longest, or nil.
func firstLost(feeds view.Feeds) (first *store.FeedRecord) {
	for _, f := range feeds.Records {
		if !f.LostAt.IsZero() && (first == nil || f.LostAt.Before(first.LostAt)) {
			first = f
		}
	}
	return first
}

// RenewFeed restarts the TTL of a feed's lease, and writes no etcd revision. CodeLeaseNotFound means "report again".
func (r *Registry) RenewFeed(ctx context.Context, namespace, secret string) error {
	ctx, cancel := context.WithTimeout(ctx, r.store.Timeouts.Step)
	defer cancel()
	id, ttl := feedLease(namespace, secret), 0
	look := func(s *view.EtcdState) {
		if feeds := s.Feeds[namespace]; feeds.Leased[id] && feeds.Records[id] != nil {
			ttl = feeds.Records[id].Report.TTLSeconds
		}
	}
	r.view.Read(look)
	if ttl == 0 {
		if err := r.barrier.Sync(ctx); err != nil {
			return store.Refusal(err)
		}
		r.view.Read(look)
	}
	if ttl != 0 {
		if _, err := r.store.Leases.Renew(ctx, id, ttl); !errors.Is(err, lease.ErrNotFound) {
			return store.Refusal(err)
		}
	}
	return engine.Errorf(engine.CodeLeaseNotFound, "this lease holds no feed's report in namespace %s: report again", namespace)
}

// ReleaseFeed removes the report of a feed that stops on purpose, even if its lease has lapsed. Having none is no error.
func (r *Registry) ReleaseFeed(ctx context.Context, namespace, secret string) error {
	id := feedLease(namespace, secret)
	_, err := r.committer.write(ctx, store.FeedsOf(namespace), func(s *view.EtcdState, _ *view.Entry) (*store.Change, error) {
		return forgetting(s.Feeds[namespace], id), nil
	})
	if err == nil {
		_ = r.store.Revoke(ctx, id) // This fails a report that is still under way. Unrenewed, the lease lapses by itself.
	}
	return err
}

// ForgetFeed removes a feed by its ID, and so its findings. One that lives reports again. Its refusals are
// CodeInvalid, CodeForbidden and CodeNotFound.
func (r *Registry) ForgetFeed(ctx context.Context, namespace, id string, by Caller) error {
	if !by.Admin {
		return engine.Errorf(engine.CodeForbidden, "a feed's report is that feed's own: use an admin token")
	}
	if err := engine.CheckFeedID(id); err != nil {
		return err
	}
	_, err := r.committer.write(ctx, store.FeedsOf(namespace), func(s *view.EtcdState, _ *view.Entry) (*store.Change, error) {
		for _, f := range s.Feeds[namespace].Records {
			if f.PublicID() == id {
				return forgetting(s.Feeds[namespace], f.ID), nil
			}
		}
		return nil, engine.Errorf(engine.CodeNotFound, "namespace %s has no feed %s: `kvregistry feeds` lists them", namespace, id)
	})
	return err
}

// forgetting returns nil if there is no such feed.
func forgetting(feeds view.Feeds, id lease.ID) *store.Change {
	if feeds.Records[id] == nil {
		return nil
	}
	return &store.Change{Feeds: &store.FeedChange{Forget: []lease.ID{id}, Empties: len(feeds.Records) == 1}}
}

// Feeds returns a namespace's feeds by the name of their router. Their reports are shared, and must not be changed.
func (r *Registry) Feeds(namespace string, c Consistency) ([]engine.Feed, Freshness, error) {
	var all []engine.Feed
	freshness, err := r.reader.read(c, func(s *view.EtcdState) error {
		for _, f := range s.Feeds[namespace].InOrder() {
			all = append(all, describeFeed(namespace, f, s.Feeds[namespace].Leased[f.ID]))
		}
		return nil
	})
	slices.SortStableFunc(all, func(a, b engine.Feed) int { return strings.Compare(a.Name, b.Name) })
	return all, freshness, err
}

func describeFeed(namespace string, f *store.FeedRecord, leased bool) engine.Feed {
	feed := engine.Feed{
		Namespace: namespace, ID: f.PublicID(), State: engine.FeedUnconfirmed, By: f.By,
		StartedAt: f.StartedAt, ChangedAt: f.ChangedAt, LostAt: f.LostAt, Name: f.Report.RouterName(), Report: f.Report,
	}
	if leased {
		feed.State = engine.FeedLive
	} else if !f.LostAt.IsZero() {
		feed.State = engine.FeedLost
	}
	return feed
}
