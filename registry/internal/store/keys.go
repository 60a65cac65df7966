package store

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/lease"
)

// Keys is the registry's prefix in etcd. docs/internals.md describes the layout.
type Keys string

// The kinds of watched key.
const (
	KindHead        = "head"
	KindRecord      = "engine"
	KindFence       = "fence"
	KindLease       = "lease"
	KindPresence    = "replica"
	KindCordon      = "cordon"
	KindCordonFence = "cordon-fence"
	KindEvents      = "events"
	KindEventGaps   = "event-gaps"
	KindRoster      = "roster"
	KindFeed        = "feed"
	KindFeedLease   = "feed-lease"
	KindFeedFence   = "feed-fence"
)

// Ref names an engine.
type Ref struct{ Namespace, Name string }

func (r Ref) String() string { return r.Namespace + "/" + r.Name }

// AllCordons stands for a name in a commit to any cordon. They are few, so they share one fence.
var AllCordons Ref

// Watched is the prefix of the keys that every replica keeps in memory.
func (k Keys) Watched() string { return string(k) + "/view/" }

// Head is the key that every commit writes.
func (k Keys) Head() string { return k.Watched() + KindHead }

func (k Keys) record(r Ref) string { return k.Watched() + KindRecord + "/" + r.String() }

func (k Keys) fence(r Ref) string {
	if r == AllCordons {
		return k.Watched() + KindCordonFence
	}
	if r == FeedsOf(r.Namespace) {
		return k.Watched() + KindFeedFence + "/" + r.Namespace
	}
	return k.Watched() + KindFence + "/" + r.String()
}

func (k Keys) cordon(r Ref) string { return k.Watched() + KindCordon + "/" + r.String() }

func (k Keys) events(r Ref) string { return k.Watched() + KindEvents + "/" + r.String() }

func (k Keys) eventGaps(namespace string) string {
	return k.Watched() + KindEventGaps + "/" + namespace
}

func (k Keys) roster() string { return k.Watched() + KindRoster }

func (k Keys) lease(id lease.ID) string { return k.Watched() + KindLease + "/" + idText(id) }

func (k Keys) presence(id lease.ID) string { return k.Watched() + KindPresence + "/" + idText(id) }

// bulk is the prefix of all the worker data under one lease.
func (k Keys) bulk(id lease.ID) string { return string(k) + "/bulk/" + idText(id) + "/" }

// batch is the prefix of the worker data of one registration.
func (k Keys) batch(l *LeaseRecord) string { return k.bulk(l.ID) + l.Batch + "/" }

func (k Keys) chunk(l *LeaseRecord, worker, chunk int) string {
	return fmt.Sprintf("%s%06x.%04x", k.batch(l), worker, chunk)
}

func idText(id lease.ID) string { return strconv.FormatInt(int64(id), 16) }

// Key is a watched key, taken apart. It has a Ref, a Lease or both, as its Kind needs.
// The Name in a cordon's Ref is the host, and in that of events their id.
type Key struct {
	Kind  string
	Ref   Ref
	Lease lease.ID
}

// Parse takes a watched key apart.
func (k Keys) Parse(key []byte) Key {
	kind, rest, _ := strings.Cut(string(key[len(k.Watched()):]), "/")
	if kind == KindLease || kind == KindPresence {
		id, _ := strconv.ParseInt(rest, 16, 64) // A foreign key gives 0, which is no lease.
		return Key{Kind: kind, Lease: lease.ID(id)}
	}
	namespace, name, _ := strings.Cut(rest, "/")
	if kind == KindFeed || kind == KindFeedLease {
		id, _ := strconv.ParseInt(name, 16, 64)
		return Key{Kind: kind, Ref: FeedsOf(namespace), Lease: lease.ID(id)}
	}
	return Key{Kind: kind, Ref: Ref{namespace, name}}
}
