package store

import (
	"fmt"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
)

// FeedRecord is a feed's last report. It outlasts the feed's lease, which holds only an empty key beside it.
type FeedRecord struct {
	Report engine.FeedReport `json:"report"`
	// By is the name of the token that reported.
	By        string    `json:"by,omitzero"`
	StartedAt time.Time `json:"started_at"`
	ChangedAt time.Time `json:"changed_at"`
	// FaultAt is since when the router has been out of reach, or has lacked a side.
	FaultAt time.Time `json:"fault_at,omitzero"`
	// LostAt is set once a settled registry has seen the lease stay away.
	LostAt time.Time `json:"lost_at,omitzero"`

	ID lease.ID `json:"-"`
	// Size is that of the stored JSON, once UnpackFeed has read it.
	Size int64 `json:"-"`
}

// UnpackFeed is Unpack for a feed's record, whose ID and Size it sets.
func UnpackFeed(id lease.ID, value []byte) (f *FeedRecord, err error) {
	f = &FeedRecord{ID: id}
	f.Size, err = unpack(value, f)
	return f, err
}

// PublicID is the feed's id in the API.
func (f *FeedRecord) PublicID() string { return fmt.Sprintf("%016x", int64(f.ID)) }

// SharesJobWith reports whether another feed fills the same router, with some of the same engines.
func (f *FeedRecord) SharesJobWith(other *FeedRecord) bool {
	return f.ID != other.ID && f.Report.Router == other.Report.Router && f.Report.RouterName() == other.Report.RouterName() &&
		f.Report.Selector.Overlaps(&other.Report.Selector)
}

// FeedChange is what one commit does to a namespace's feeds.
type FeedChange struct {
	// Put is set if a record changes. Unless it is lost, its lease must have been granted.
	Put    *FeedRecord
	Forget []lease.ID
	// Empties says that no feed is left, so that their fence goes too.
	Empties bool
}

// feedsName is no engine's.
const feedsName = "/feeds"

// FeedsOf stands for a name in a commit to a namespace's feeds, which share one fence.
func FeedsOf(namespace string) Ref { return Ref{namespace, feedsName} }

func (k Keys) feed(kind, namespace string, id lease.ID) string {
	return k.Watched() + kind + "/" + namespace + "/" + idText(id)
}

func (k Keys) feedOperations(at Ref, c *FeedChange) (ops []clientv3.Op) {
	for _, id := range c.Forget {
		ops = append(ops, clientv3.OpDelete(k.feed(KindFeed, at.Namespace, id)), clientv3.OpDelete(k.feed(KindFeedLease, at.Namespace, id)))
	}
	if f := c.Put; f != nil {
		ops = append(ops, clientv3.OpPut(k.feed(KindFeed, at.Namespace, f.ID), pack(f)))
		if f.LostAt.IsZero() {
			ops = append(ops, clientv3.OpPut(k.feed(KindFeedLease, at.Namespace, f.ID), "", clientv3.WithLease(clientv3.LeaseID(f.ID))))
		}
	}
	return ops
}
