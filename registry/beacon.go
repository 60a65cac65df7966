package registry

import (
	"context"
	"errors"
	"time"

	"github.com/google/uuid"
	"go.etcd.io/etcd/api/v3/mvccpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
)

const (
	beaconInterval = 400 * time.Millisecond
	beaconSettled  = "settled"
)

// beacons is the replica's part in the keys by which replicas see each other.
// Each is on a lease as short as any worker's, so when etcd drops live leases
// it goes among the first. The view's lock guards the fields.
type beacons struct {
	own lease.ID
	// vouch asks this replica to tell a newcomer that the registry is settled.
	vouch chan struct{}
}

func newBeacons() beacons {
	return beacons{own: lease.Derive("", uuid.NewString()), vouch: make(chan struct{}, 1)}
}

// sawBeacon spares a replica that joins a settled registry its settling time.
// An old key would prove nothing, as its writer may be dead, so a settled
// replica answers each new beacon by writing its own again.
func (v *view) sawBeacon(id lease.ID, kv *mvccpb.KeyValue) {
	switch {
	case id == v.beacons.own:
	case string(kv.Value) == beaconSettled:
		if v.health.why == whyStarted {
			v.health.until = time.Time{}
		}
	case v.settled():
		select {
		case v.beacons.vouch <- struct{}{}:
		default:
		}
	}
}

// leads reports whether this replica is the one that does the tidying.
func (v *view) leads() bool {
	for id := range v.replicas {
		if id < v.beacons.own {
			return false
		}
	}
	return true
}

func (r *Registry) keepBeacon(ctx context.Context) {
	select {
	case <-r.Loaded():
	case <-ctx.Done():
		return
	}
	for vouch := false; ; {
		_ = r.shine(ctx, vouch) // The probe reports an outage, and a lost beacon shows in the view.
		select {
		case <-ctx.Done():
			return
		case <-r.view.beacons.vouch:
			vouch = true
		case <-time.After(beaconInterval):
			vouch = false
		}
	}
}

func (r *Registry) shine(ctx context.Context, vouch bool) error {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	v := r.view
	v.mu.RLock()
	id := v.beacons.own
	_, lit := v.replicas[id]
	vouch = vouch && v.settled()
	v.mu.RUnlock()
	_, err := r.leases.Renew(ctx, id)
	if errors.Is(err, lease.ErrNotFound) {
		_, err = r.leases.Grant(ctx, id, engine.MinTTL)
		lit, vouch = false, false
	}
	if err != nil || lit && !vouch {
		return err
	}
	value := ""
	if vouch {
		value = beaconSettled
	}
	_, err = r.store.do(ctx, "commit", slowHedge, clientv3.OpPut(r.store.keys.beacon(id), value, clientv3.WithLease(clientv3.LeaseID(id))))
	return err
}
