package view

import (
	"context"
	"iter"
	"slices"

	"github.com/rs/zerolog"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// Position says how far one listing of etcd, and the watch after it, have come.
type Position struct {
	// Revision is 0 until etcd has been listed.
	Revision int64
	// Head is the value of the head key, and Format the stored format that it gives.
	Head   string
	Format int
	// KeyCount is the number of watched keys.
	KeyCount int64
	// Following is done once the state may differ from etcd, which is then
	// listed again. Abandon ends it.
	Following context.Context
	Abandon   context.CancelCauseFunc
}

// Continues reports whether a value of the head key belongs to the same data as this position.
func (p *Position) Continues(head []byte) bool {
	return string(head) == p.Head || store.IsMigration(p.Head, string(head))
}

// EtcdState holds the watched keys, arranged for reading. Once it is installed,
// the view's lock guards it.
type EtcdState struct {
	Position
	// Health is the view's own, which outlives a listing.
	Health     *Health
	Namespaces map[string]*Namespace
	// Replicas has the value of each replica's presence key, by its lease.
	Replicas map[lease.ID]store.Presence
	// Witness is what this replica's key should say.
	Witness store.Witness
	// Cordons are by namespace and host.
	Cordons map[string]map[string]*engine.Cordon
	// Events are by namespace, with the registry's under store.OwnEvents.
	Events map[string]EventLog
	// Feeds are by namespace.
	Feeds  map[string]Feeds
	Roster store.Roster
	// ViewBytes is the sum of the namespaces', and of their feeds'.
	ViewBytes int64

	keys         store.Keys
	headRevision int64
	cordonFence  int64
	leases       map[lease.ID]*leaseState
	// lapses are in the order of their revisions.
	lapses []lapse
	// dirty lists the entries whose Boot is out of date.
	dirty []*Entry
	// dropped has the ids of the deleted batches that are still in Events, by namespace.
	dropped map[string]map[string]bool
}

// NewEtcdState returns an empty state, to be filled by Load.
func NewEtcdState(ctx context.Context, keys store.Keys) *EtcdState {
	s := &EtcdState{
		Namespaces: map[string]*Namespace{}, Replicas: map[lease.ID]store.Presence{}, Cordons: map[string]map[string]*engine.Cordon{},
		Events: map[string]EventLog{}, keys: keys, leases: map[lease.ID]*leaseState{}, dropped: map[string]map[string]bool{},
		Feeds: map[string]Feeds{},
	}
	s.Following, s.Abandon = context.WithCancelCause(ctx)
	return s
}

// Load adds one key of a listing, before Install.
func (s *EtcdState) Load(kv *mvccpb.KeyValue, log *zerolog.Logger) {
	s.store(decode(s.keys, &mvccpb.Event{Kv: kv}, log))
}

// write is one event with its value decoded. A damaged value decodes to nil, as a deleted one does.
type write struct {
	store.Key
	kv          *mvccpb.KeyValue
	deleted     bool
	record      *store.Record
	leaseRecord *store.LeaseRecord
	cordon      *engine.Cordon
	feed        *store.FeedRecord
	events      *store.EventBatch
	gaps        store.EventGaps
	roster      store.Roster
	presence    store.Presence
}

func decode(keys store.Keys, event *mvccpb.Event, log *zerolog.Logger) write {
	w := write{Key: keys.Parse(event.Kv.Key), kv: event.Kv, deleted: event.Type == mvccpb.Event_DELETE}
	var err error
	switch {
	case w.deleted:
	case w.Kind == store.KindRecord:
		w.record, err = store.UnpackRecord(w.kv.Value)
	case w.Kind == store.KindLease:
		w.leaseRecord = new(store.LeaseRecord)
		err = store.Unpack(w.kv.Value, w.leaseRecord)
		w.leaseRecord.Link(w.Lease, w.kv.ModRevision)
	case w.Kind == store.KindCordon:
		w.cordon = new(engine.Cordon)
		err = store.Unpack(w.kv.Value, w.cordon)
	case w.Kind == store.KindFeed:
		w.feed, err = store.UnpackFeed(w.Lease, w.kv.Value)
	case w.Kind == store.KindEvents:
		w.events = &store.EventBatch{ID: w.Ref.Name, Revision: w.kv.ModRevision, Size: len(w.kv.Value)}
		err = store.Unpack(w.kv.Value, w.events)
	case w.Kind == store.KindEventGaps:
		err = store.Unpack(w.kv.Value, &w.gaps)
	case w.Kind == store.KindPresence:
		w.presence = store.UnpackPresence(w.kv.Value)
	case w.Kind == store.KindRoster:
		err = store.Unpack(w.kv.Value, &w.roster)
		w.roster.Revision = w.kv.ModRevision
	}
	if err != nil {
		log.Error().Err(err).Bytes("key", w.kv.Key).Msg("ignoring a damaged value")
		w.record, w.leaseRecord, w.cordon, w.feed, w.events = nil, nil, nil, nil, nil
	}
	return w
}

func (s *EtcdState) store(w write) {
	switch {
	case w.Kind == store.KindHead:
		s.headRevision = w.kv.ModRevision
		if string(w.kv.Value) != s.Head {
			s.Head, s.Format = string(w.kv.Value), store.FormatOf(string(w.kv.Value))
		}
	case w.Kind == store.KindRecord:
		s.setRecord(w.Ref, w.record)
	case w.Kind == store.KindLease:
		s.setLease(w.Lease, w.leaseRecord)
	case w.Kind == store.KindFence && w.deleted:
		s.touch(w.Ref).Fence = 0
	case w.Kind == store.KindFence:
		s.touch(w.Ref).Fence = w.kv.ModRevision
	case w.Kind == store.KindPresence && w.deleted:
		delete(s.Replicas, w.Lease)
	case w.Kind == store.KindPresence:
		s.Replicas[w.Lease] = w.presence
	case w.Kind == store.KindCordonFence && w.deleted:
		s.cordonFence = 0
	case w.Kind == store.KindCordonFence:
		s.cordonFence = w.kv.ModRevision
	case w.Kind == store.KindCordon:
		s.setCordon(w.Ref.Namespace, w.Ref.Name, w.cordon)
	case w.Kind == store.KindFeed || w.Kind == store.KindFeedLease || w.Kind == store.KindFeedFence:
		s.storeFeed(w)
	case w.Kind == store.KindRoster:
		s.Roster = w.roster
	case w.Kind == store.KindEventGaps:
		s.setEventGaps(w.Ref.Namespace, w.gaps.Gaps)
	case w.Kind == store.KindEvents && w.deleted:
		s.dropEvents(w.Ref)
	case w.events != nil && len(w.events.Events) > 0:
		s.addEvents(w.Ref.Namespace, w.events)
	}
}

// LiveNamespaces counts the namespaces that have an engine that is not down.
func (s *EtcdState) LiveNamespaces() (n int) {
	for _, namespace := range s.Namespaces {
		if namespace.Live() > 0 {
			n++
		}
	}
	return n
}

// setCordon stores a host's cordon, or with nil removes it.
func (s *EtcdState) setCordon(namespace, host string, cordon *engine.Cordon) {
	if s.Cordons[namespace] == nil {
		s.Cordons[namespace] = map[string]*engine.Cordon{}
	}
	s.Cordons[namespace][host] = cordon
	if cordon == nil {
		delete(s.Cordons[namespace], host)
	}
	if len(s.Cordons[namespace]) == 0 {
		delete(s.Cordons, namespace)
	}
	if n := s.Namespaces[namespace]; n != nil {
		for _, e := range n.WithHost(host) {
			s.touch(e.Ref)
		}
	}
}

// Entry returns what is stored under a name, which is a blank entry if nothing is.
func (s *EtcdState) Entry(at store.Ref) *Entry {
	if at == store.AllCordons {
		return &Entry{Fence: s.cordonFence}
	}
	if at == store.FeedsOf(at.Namespace) {
		return &Entry{Fence: s.Feeds[at.Namespace].fence}
	}
	n := s.Namespaces[at.Namespace]
	if n != nil && n.entries[at.Name] != nil {
		return n.entries[at.Name]
	}
	return &Entry{Ref: at, Space: n}
}

// Boot returns a name's engine, or nil.
func (s *EtcdState) Boot(at store.Ref) *Boot { return s.Entry(at).Boot }

// Boots yields a namespace's engines by name.
func (s *EtcdState) Boots(namespace string) iter.Seq[*Boot] {
	return func(yield func(*Boot) bool) {
		if n := s.Namespaces[namespace]; n != nil {
			for _, e := range n.inOrder {
				if e.Boot != nil && !yield(e.Boot) {
					return
				}
			}
		}
	}
}

// AllBoots returns what Boots yields.
func (s *EtcdState) AllBoots(namespace string) []*Boot {
	n := s.Namespaces[namespace]
	if n == nil {
		return nil
	}
	return slices.AppendSeq(make([]*Boot, 0, n.Len()), s.Boots(namespace))
}

// Lease returns a lease's record if it is still in etcd, and whether it belongs
// to a current boot that has not ended.
func (s *EtcdState) Lease(id lease.ID) (record *store.LeaseRecord, current bool) {
	l := s.leases[id]
	if l == nil || l.lapsed {
		return nil, false
	}
	return l.LeaseRecord, s.Entry(l.Ref()).isCurrent(l)
}

// touch returns the name's entry, made if need be, and marks it dirty.
func (s *EtcdState) touch(at store.Ref) *Entry {
	n := s.Namespaces[at.Namespace]
	if n == nil {
		n = newNamespace()
		s.Namespaces[at.Namespace] = n
	}
	e := n.entries[at.Name]
	if e == nil {
		e = &Entry{Ref: at, Space: n, leases: map[lease.ID]*leaseState{}}
		n.add(e)
	}
	if !e.dirty {
		e.dirty = true
		s.dirty = append(s.dirty, e)
	}
	return e
}

// setRecord stores a name's record, or with nil removes it.
func (s *EtcdState) setRecord(at store.Ref, record *store.Record) {
	e := s.touch(at)
	if e.record != nil {
		s.addViewBytes(e.Space, -RecordBytes(e.record.Size))
	}
	if record != nil {
		s.addViewBytes(e.Space, RecordBytes(record.Size))
	}
	for _, other := range e.Space.setRecord(e, record) {
		s.touch(other.Ref)
	}
}

// setLease stores what a lease holds, or with nil removes it.
func (s *EtcdState) setLease(id lease.ID, record *store.LeaseRecord) {
	if old := s.leases[id]; old != nil {
		// An ended boot's leases are no part of the engine, and may go by the thousand.
		e := s.Entry(old.Ref())
		if e.record == nil || e.isCurrent(old) {
			s.touch(e.Ref)
		}
		delete(e.leases, id)
		delete(s.leases, id)
		e.Space.Bytes -= old.Bytes()
		s.addViewBytes(e.Space, -LeaseBytes(old.LeaseRecord))
	}
	if record != nil {
		e, l := s.touch(record.Ref()), &leaseState{LeaseRecord: record}
		e.leases[id], s.leases[id] = l, l
		e.Space.Bytes += record.Bytes()
		s.addViewBytes(e.Space, LeaseBytes(record))
	}
}

// rebuildDirty brings the dirty entries' boots up to date, and drops empty entries.
func (s *EtcdState) rebuildDirty(rebuilt func(at store.Ref, old, next *Boot)) {
	for _, e := range s.dirty {
		old := e.Boot
		e.Space.rebuild(e, s.Cordons[e.Namespace])
		if len(e.Space.entries) == 0 {
			delete(s.Namespaces, e.Namespace)
		}
		rebuilt(e.Ref, old, e.Boot)
	}
	s.dirty = nil
}
