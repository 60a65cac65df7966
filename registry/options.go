package registry

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"time"

	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/internal/etcd"
)

// Options configure a replica. A zero field means its default.
// A refusal by one of the limits carries its engine.Limit.
type Options struct {
	// DataDir holds the embedded etcd, which is used when Etcd has no endpoints.
	DataDir string
	// QuotaBytes is the embedded etcd's size limit.
	QuotaBytes int64
	// MinFreeBytes is how much of DataDir's disk registrations leave free.
	MinFreeBytes int64
	Etcd         Etcd
	// Prefix is where the registry's keys are in etcd.
	Prefix string

	// Settle is how long after a start or a fault the registry says that live
	// engines may be missing. The default is 15 seconds, and NoSettle is none.
	Settle time.Duration
	// Retention is how long an ended boot is remembered.
	Retention time.Duration
	// EventRetention is how long an event is. The default is a week, or Retention if that is longer.
	EventRetention time.Duration
	// Name is what findings call this replica. One that starts under the name of a lost one replaces it.
	Name string

	CacheEntries int
	// CacheBytes and the two budgets below take at most half of MemoryLimit by default.
	CacheBytes int64
	// MaxInFlightBytes bounds the memory of all requests together.
	MaxInFlightBytes int64
	// MaxViewBytes bounds the memory of all engines' specs, ranks and history.
	MaxViewBytes int64
	// MaxWrites is how many writes may be at etcd together, or a quarter of that at the
	// embedded one. As many urgent ones may be, too.
	MaxWrites     int
	MaxNamespaces int
	// These five are per namespace. The events of one write count as one.
	MaxEvents  int
	MaxEngines int
	MaxBytes   int64
	MaxWatches int
	MaxWaits   int
	// MaxWatchBacklog is how many bytes a watcher may fall behind before it is cut off.
	MaxWatchBacklog int64

	Log zerolog.Logger
}

// NoSettle is the Settle of a registry that is settled as soon as it has read etcd.
const NoSettle = -time.Nanosecond

// Etcd says how to reach an external etcd, which any number of replicas may share.
type Etcd struct {
	Endpoints          []string
	TLS                *tls.Config
	Username, Password string
	// QuotaBytes is its --quota-backend-bytes, for an etcd before 3.6, which does not report it. The default is etcd's, 2 GiB.
	QuotaBytes int64
}

// WithDefaults returns o with its zero fields filled in.
func (o Options) WithDefaults() Options {
	o.QuotaBytes = cmp.Or(o.QuotaBytes, etcd.DefaultQuota)
	o.MinFreeBytes = cmp.Or(o.MinFreeBytes, 256<<20)
	o.Prefix = cmp.Or(o.Prefix, "/kvregistry")
	o.Settle = cmp.Or(o.Settle, 15*time.Second)
	o.Retention = cmp.Or(o.Retention, 24*time.Hour)
	o.EventRetention = cmp.Or(o.EventRetention, max(7*24*time.Hour, o.Retention))
	o.CacheEntries = cmp.Or(o.CacheEntries, 65536)
	o.MaxWrites = cmp.Or(o.MaxWrites, 128)
	o.MaxNamespaces = cmp.Or(o.MaxNamespaces, 1024)
	o.MaxEngines = cmp.Or(o.MaxEngines, 32768)
	o.MaxEvents = cmp.Or(o.MaxEvents, 50000)
	o.MaxBytes = cmp.Or(o.MaxBytes, 1536<<20)
	o.MaxWatches = cmp.Or(o.MaxWatches, 20000)
	o.MaxWaits = cmp.Or(o.MaxWaits, 20000)
	o.MaxWatchBacklog = cmp.Or(o.MaxWatchBacklog, 16<<20)
	return o.withBudgets(MemoryLimit())
}

func (o *Options) connect(ctx context.Context) (*etcd.Conn, error) {
	switch e := o.Etcd; {
	case len(e.Endpoints) > 0:
		return etcd.Dial(ctx, etcd.DialOptions{Endpoints: e.Endpoints, TLS: e.TLS, Username: e.Username, Password: e.Password, Log: o.Log})
	case o.DataDir == "":
		return nil, errors.New("the registry has no store: give a data directory, or etcd's endpoints")
	default:
		return etcd.Embed(ctx, etcd.EmbedOptions{Dir: o.DataDir, QuotaBytes: o.QuotaBytes, Log: o.Log})
	}
}
