package llmd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/internal/feed"
)

const (
	resolveEvery   = 2 * time.Second
	resolveTimeout = 5 * time.Second
)

var errResolving = fmt.Errorf("%w: its host name is being resolved", feed.ErrPending)

type lookupFunc func(ctx context.Context, network, host string) ([]netip.Addr, error)

// boot identifies a resolved name. A new boot may be a new pod, so it never gets the last one's address.
type boot struct{ endpoint, id string }

func bootOf(w feed.Worker) boot {
	if len(w.Boots) == 0 {
		return boot{}
	}
	return boot{w.URL, w.Boots[0].ID}
}

// hosts gives endpoints the IPv4 addresses that llm-d wants. Names are
// resolved in the background, so that a slow one holds up no other engine.
type hosts struct {
	lookup  lookupFunc
	every   time.Duration
	running sync.WaitGroup

	mu    sync.Mutex
	names map[boot]*resolvedName
}

type resolvedName struct {
	stop context.CancelFunc
	used bool
	// address outlives a failed lookup. err is why there has never been one.
	address string
	err     error
}

func newHosts(lookup lookupFunc) *hosts {
	return &hosts{lookup: lookup, every: resolveEvery, names: map[boot]*resolvedName{}}
}

// address never blocks. Until a name is first resolved, it has the address that was written for this boot, if any.
func (h *hosts) address(ctx context.Context, b boot, written string) (string, error) {
	at := addressOf(b.endpoint)
	if ip, err := netip.ParseAddr(at.Host); err == nil && ip.Unmap().Is4() {
		return ip.Unmap().String(), nil
	} else if err == nil || at.Host == "" {
		return "", errors.New("llm-d takes only IPv4 addresses")
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	name := h.names[b]
	if name == nil {
		ctx, stop := context.WithCancel(ctx)
		name = &resolvedName{stop: stop, address: written, err: errResolving}
		h.names[b] = name
		h.running.Go(func() { h.follow(ctx, at.Host, name) })
	}
	name.used = true
	if name.address == "" {
		return "", name.err
	}
	return name.address, nil
}

func (h *hosts) follow(ctx context.Context, host string, name *resolvedName) {
	for ctx.Err() == nil {
		addresses, err := h.resolve(ctx, host)
		h.mu.Lock()
		name.err = err
		if err == nil && !slices.Contains(addresses, name.address) {
			name.address = slices.Min(addresses)
		}
		h.mu.Unlock()
		select {
		case <-ctx.Done():
		case <-time.After(h.every):
		}
	}
}

func (h *hosts) resolve(ctx context.Context, host string) (addresses []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, resolveTimeout)
	defer cancel()
	ips, err := h.lookup(ctx, "ip4", host)
	for _, ip := range ips {
		if ip.Unmap().Is4() && !ip.Unmap().IsUnspecified() {
			addresses = append(addresses, ip.Unmap().String())
		}
	}
	if len(addresses) > 0 {
		return addresses, nil
	}
	// The resolver's own text has ports in it, and would be logged anew at each try.
	cause := "has none"
	if dns, ok := errors.AsType[*net.DNSError](err); ok && !dns.IsNotFound {
		cause = "could not be resolved"
	}
	return nil, fmt.Errorf("llm-d takes only IPv4 addresses, and %s %s", host, cause)
}

// forgetUnused stops resolving the names that address has not been asked for since the last call.
func (h *hosts) forgetUnused() {
	h.mu.Lock()
	defer h.mu.Unlock()
	maps.DeleteFunc(h.names, func(_ boot, name *resolvedName) bool {
		unused := !name.used
		name.used = false
		if unused {
			name.stop()
		}
		return unused
	})
}

func (h *hosts) close() {
	h.forgetUnused()
	h.running.Wait()
}
