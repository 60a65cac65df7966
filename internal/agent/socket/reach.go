package socket

import (
	"cmp"
	"context"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	dialTimeout = 2 * time.Second
	// missesToReport rounds in a row outlast the default TTL, so that a dead peer expires before anyone reports it.
	missesToReport = 3
)

// Unreachable returns the ready peers that the named engine's ranks cannot reach: those whose handshake keeps
// failing in a plug-in, and those whose control port has stopped accepting the node's connections.
func (s *Server) Unreachable(name string) []engine.Unreachable {
	found := slices.Concat(s.peers.dials.unreachable(name), s.failedHandshakes(name))
	slices.SortFunc(found, func(a, b engine.Unreachable) int {
		return cmp.Or(strings.Compare(a.Name, b.Name), strings.Compare(a.BootID, b.BootID), strings.Compare(a.Detail, b.Detail))
	})
	found = slices.CompactFunc(found, func(a, b engine.Unreachable) bool { return a.Name == b.Name && a.BootID == b.BootID })
	for i := range found {
		found[i].Detail = clip(found[i].Detail, engine.MaxUnreachableDetail)
	}
	// One bad entry must not have the whole registration refused.
	found = slices.DeleteFunc(found, func(u engine.Unreachable) bool { return u.Normalize() != nil })
	return found[:min(len(found), engine.MaxUnreachable)]
}

// dials checks the peers that ranks were given, since a connector notices a dead link only by a request that hangs.
// The agent dials once for all ranks, and outside their GIL.
type dials struct {
	changed  signal
	interval time.Duration

	mu    sync.Mutex
	links map[linkKey]*link
}

type linkKey struct{ asker, peer, bootID, version string }

type link struct {
	// addresses has one control port on each of the peer's hosts.
	addresses map[string]string
	misses    int
	// detail is that of the first miss, so that a failure whose wording varies causes no further registration.
	detail string
}

// add notes the workers of a handshake. It takes only ZMQ ports, which a bare connection does not disturb.
func (d *dials) add(asker string, peer *engine.Summary, workers []client.PeerWorker) {
	d.mu.Lock()
	defer d.mu.Unlock()
	key := linkKey{asker, peer.Name, peer.BootID, peer.Version}
	for i := range workers {
		if port := cmp.Or(workers[i].Ports["zmq"], workers[i].Ports["side_channel"]); port != 0 {
			d.links[key] = cmp.Or(d.links[key], &link{addresses: map[string]string{}})
			d.links[key].addresses[workers[i].Host] = net.JoinHostPort(workers[i].Host, strconv.Itoa(port))
		}
	}
}

func (d *dials) unreachable(asker string) (found []engine.Unreachable) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for key, l := range d.links {
		if key.asker == asker && l.misses >= missesToReport {
			found = append(found, engine.Unreachable{Name: key.peer, BootID: key.bootID, Detail: l.detail})
		}
	}
	return found
}

func (d *dials) run(ctx context.Context, table *client.Table) {
	for retry.Sleep(ctx, d.interval) {
		var round sync.WaitGroup
		d.mu.Lock()
		for key, l := range d.links {
			switch peer, _ := table.Get(key.peer); {
			case peer.BootID != key.bootID || peer.Version != key.version:
				d.note(l, nil)
				delete(d.links, key)
			case peer.State != engine.Ready:
				d.note(l, nil)
			default:
				addresses := slices.Sorted(maps.Values(l.addresses))
				round.Go(func() {
					err := dialAll(ctx, addresses)
					d.mu.Lock()
					defer d.mu.Unlock()
					d.note(l, err)
				})
			}
		}
		d.mu.Unlock()
		round.Wait()
	}
}

// note takes a round's result. It needs d.mu.
func (d *dials) note(l *link, err error) {
	wasReported := l.misses >= missesToReport
	switch {
	case err == nil:
		l.misses = 0
	case l.misses == 0:
		l.misses, l.detail = 1, err.Error()
	default:
		l.misses++
	}
	if wasReported != (l.misses >= missesToReport) {
		d.changed.fire()
	}
}

func dialAll(ctx context.Context, addresses []string) error {
	for _, address := range addresses {
		conn, err := (&net.Dialer{Timeout: dialTimeout}).DialContext(ctx, "tcp", address)
		if err != nil {
			return err
		}
		conn.Close()
	}
	return nil
}
