package view

import (
	"cmp"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// Feeds is one namespace's feeds. The zero value is that of a namespace with none.
type Feeds struct {
	Records map[lease.ID]*store.FeedRecord
	// Leased has those whose lease is in etcd.
	Leased map[lease.ID]bool
	// Bytes is about the memory of the records.
	Bytes int64

	fence int64
}

// InOrder returns the records, the earliest started first.
func (f Feeds) InOrder() []*store.FeedRecord {
	return slices.SortedFunc(maps.Values(f.Records), func(a, b *store.FeedRecord) int {
		return cmp.Or(a.StartedAt.Compare(b.StartedAt), cmp.Compare(a.ID, b.ID))
	})
}

// storeFeed takes a write to any of a namespace's keys for feeds.
func (s *EtcdState) storeFeed(w write) {
	feeds := s.Feeds[w.Ref.Namespace]
	if feeds.Records == nil {
		feeds.Records, feeds.Leased = map[lease.ID]*store.FeedRecord{}, map[lease.ID]bool{}
	}
	s.ViewBytes -= feeds.Bytes
	switch {
	case w.Kind == store.KindFeedFence && w.deleted:
		feeds.fence = 0
	case w.Kind == store.KindFeedFence:
		feeds.fence = w.kv.ModRevision
	case w.Kind == store.KindFeedLease && w.deleted:
		delete(feeds.Leased, w.Lease)
	case w.Kind == store.KindFeedLease:
		feeds.Leased[w.Lease] = true
	default:
		feeds.setRecord(w.Lease, w.feed)
	}
	s.ViewBytes += feeds.Bytes
	s.Feeds[w.Ref.Namespace] = feeds
	if feeds.fence == 0 && len(feeds.Records)+len(feeds.Leased) == 0 {
		delete(s.Feeds, w.Ref.Namespace)
	}
}

// setRecord stores a feed's record, or with nil removes it.
func (f *Feeds) setRecord(id lease.ID, record *store.FeedRecord) {
	if old := f.Records[id]; old != nil {
		f.Bytes -= RecordBytes(old.Size)
		delete(f.Records, id)
	}
	if record != nil {
		f.Bytes += RecordBytes(record.Size)
		f.Records[id] = record
	}
}
