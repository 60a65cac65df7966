package view

import (
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// Namespace is one namespace's entries, with their totals and indexes.
type Namespace struct {
	States          map[engine.State]int
	Workers, Leases int
	// Bytes is the size of the worker data, and ViewBytes about the memory of the entries.
	Bytes, ViewBytes int64
	// Changes rises whenever an entry is rebuilt.
	Changes uint64

	entries map[string]*Entry
	// inOrder has the entries by name. Hundreds of requests that each sorted them would keep renewals from the cores.
	inOrder []*Entry
	// endpoints has the entries that give each endpoint. The latest boot is last, and owns it.
	endpoints map[endpoint][]*Entry
	// engineIDs maps an id to the entries that have it, or had it in a remembered boot.
	engineIDs map[string][]*Entry
	// hosts has the entries that run on each host, or did when they were last complete.
	hosts map[string][]*Entry
	// bootIDs has the entries whose current boot has each id. The DP engines of one server share it.
	bootIDs map[string][]*Entry
}

// Entry is one name.
type Entry struct {
	store.Ref
	// Space is nil if the namespace holds nothing.
	Space *Namespace
	// Fence is the revision of the name's last commit.
	Fence int64
	// Boot is nil without a record.
	Boot *Boot

	record *store.Record
	leases map[lease.ID]*leaseState // of any boot
	dirty  bool
}

type leaseState struct {
	*store.LeaseRecord
	// lapsed means gone from etcd, but in the view until its grace is over.
	lapsed bool
}

func newNamespace() *Namespace {
	return &Namespace{
		States: map[engine.State]int{}, entries: map[string]*Entry{},
		endpoints: map[endpoint][]*Entry{}, engineIDs: map[string][]*Entry{}, hosts: map[string][]*Entry{}, bootIDs: map[string][]*Entry{},
	}
}

func (n *Namespace) add(e *Entry) {
	n.entries[e.Name] = e
	n.inOrder = slices.Insert(n.inOrder, n.place(e.Name), e)
}

func (n *Namespace) drop(e *Entry) {
	delete(n.entries, e.Name)
	place := n.place(e.Name)
	n.inOrder = slices.Delete(n.inOrder, place, place+1)
}

func (n *Namespace) place(name string) int {
	place, _ := slices.BinarySearchFunc(n.inOrder, name, func(e *Entry, name string) int { return strings.Compare(e.Name, name) })
	return place
}

// Len counts the names.
func (n *Namespace) Len() int { return len(n.entries) }

// Live counts the engines that are not down.
func (n *Namespace) Live() (live int) {
	for _, count := range n.States {
		live += count
	}
	return live - n.States[engine.Down]
}

// WithEngineID returns the entries that have an engine id, or had it in a remembered boot.
func (n *Namespace) WithEngineID(id string) []*Entry { return n.engineIDs[id] }

// WithHost returns the entries that have a canonical host, or had it when they were last complete.
func (n *Namespace) WithHost(host string) []*Entry { return n.hosts[host] }

// WithBootID returns the entries whose current boot has an id.
func (n *Namespace) WithBootID(id string) []*Entry { return n.bootIDs[id] }

// reindex moves an entry from one sorted list of keys to another.
func reindex(index map[string][]*Entry, e *Entry, from, to []string) {
	for _, key := range from {
		if !HasSorted(to, key) {
			removeFrom(index, key, e)
		}
	}
	for _, key := range to {
		if !HasSorted(from, key) {
			index[key] = append(index[key], e)
		}
	}
}

func removeFrom[K comparable](index map[K][]*Entry, key K, e *Entry) {
	index[key] = slices.DeleteFunc(index[key], func(other *Entry) bool { return other == e })
	if len(index[key]) == 0 {
		delete(index, key)
	}
}

// rebuild brings a dirty entry's boot up to date, and drops an empty entry.
func (n *Namespace) rebuild(e *Entry, cordons map[string]*engine.Cordon) {
	n.Changes++
	var oldIDs, ids, oldHosts, hosts []string
	if e.Boot != nil {
		oldIDs, oldHosts = e.Boot.KnownEngineIDs, e.Boot.knownHosts
		n.count(e.Boot, -1)
		removeFrom(n.bootIDs, e.Boot.Summary.BootID, e)
	}
	e.Boot, e.dirty = nil, false
	if e.record != nil {
		e.Boot = newBoot(e.Ref, e.record, BuildRankSet(&e.record.Spec, e.CurrentLeases), cordons, n.endpointHolder(e))
		ids, hosts = e.Boot.KnownEngineIDs, e.Boot.knownHosts
		n.count(e.Boot, +1)
		n.bootIDs[e.Boot.Summary.BootID] = append(n.bootIDs[e.Boot.Summary.BootID], e)
	}
	reindex(n.engineIDs, e, oldIDs, ids)
	reindex(n.hosts, e, oldHosts, hosts)
	if e.record == nil && e.Fence == 0 && len(e.leases) == 0 {
		n.drop(e)
	}
}

func (n *Namespace) count(b *Boot, sign int) {
	n.States[b.Summary.State] += sign
	n.Workers += sign * len(b.Workers)
	n.Leases += sign * b.Leases
}

func (e *Entry) isCurrent(l *leaseState) bool {
	return e.record != nil && e.record.Boot.Reason == "" && e.record.Boot.BootID == l.BootID
}

// CurrentLeases yields the leases of the current boot, unless that has ended.
// It includes those that have lapsed and are in their grace.
func (e *Entry) CurrentLeases(yield func(*store.LeaseRecord) bool) {
	for _, l := range e.leases {
		if e.isCurrent(l) && !yield(l.LeaseRecord) {
			return
		}
	}
}

// OtherLeases returns the current boot's leases that are still in etcd, apart from one.
func (e *Entry) OtherLeases(except lease.ID) (others []*store.LeaseRecord) {
	for id, l := range e.leases {
		if id != except && !l.lapsed && e.isCurrent(l) {
			others = append(others, l.LeaseRecord)
		}
	}
	return others
}

// EndedLeases returns the leases that are still in etcd though their boot has ended.
func (e *Entry) EndedLeases() (ended []lease.ID) {
	if e.Boot != nil && len(e.leases) <= e.Boot.Leases {
		return nil
	}
	for id, l := range e.leases {
		if !l.lapsed && !e.isCurrent(l) {
			ended = append(ended, id)
		}
	}
	return ended
}
