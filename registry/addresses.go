package registry

import (
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const (
	// addressBytes bounds the addresses that a record keeps. It has room for two ports in each rank of the widest engine.
	addressBytes = 96 << 10
	portBytes    = len("65535,")
)

// addressesOf yields where a boot listens, as far as its spec, its nodes and its live ranks say, and the first rank of each replica.
func addressesOf(b *view.Boot, yield func(host string, port int)) {
	if at, ok := b.Summary.EndpointAddress(); ok {
		yield(at.Host, at.Port)
	}
	if at := b.Summary.Bootstrap; at != nil {
		yield(at.Host, at.Port)
	}
	for i := range b.Summary.Nodes {
		for _, at := range b.Summary.Nodes[i].SideChannels {
			yield(at.Host, at.Port)
		}
	}
	for _, replica := range b.Record.Replicas {
		for _, port := range replica.Ports {
			yield(replica.Host, port)
		}
	}
	workerAddresses(b.Workers, yield)
}

func workerAddresses(workers []*store.WorkerMeta, yield func(host string, port int)) {
	for _, w := range workers {
		for _, port := range w.Ports {
			yield(w.Host, port)
		}
	}
}

// listensOn takes a canonical host.
func listensOn(b *view.Boot, host string, port int) (does bool) {
	addressesOf(b, func(h string, p int) { does = does || p == port && engine.CanonicalHost(h) == host })
	return does
}

// listenedOn reports whether an address was last had by a given boot of the record's name.
func listenedOn(rec *store.Record, bootID, host string, port int) bool {
	return slices.ContainsFunc(rec.Addresses, func(a store.Addresses) bool {
		return a.BootID == bootID && view.HasSorted(a.Ports[host], port)
	})
}

// rememberAddresses adds to those of the record's current boot. An address stays only with the last boot
// that had it, so a name that restarts in place keeps one set.
func rememberAddresses(rec *store.Record, each func(yield func(host string, port int))) {
	own := store.Addresses{BootID: rec.Boot.BootID, Ports: map[string][]int{}}
	each(func(host string, port int) {
		host = engine.CanonicalHost(host)
		own.Ports[host] = append(own.Ports[host], port)
	})
	all := append([]store.Addresses{own}, rec.Addresses...)
	if len(all) > 1 && all[1].BootID == own.BootID {
		for host, ports := range all[1].Ports {
			own.Ports[host] = append(own.Ports[host], ports...)
		}
		all = slices.Delete(all, 1, 2)
	}
	rec.Addresses = nil
	seen, size := map[engine.HostPort]bool{}, 0
	for _, set := range all {
		if set.BootID != own.BootID && !slices.ContainsFunc(rec.Past, func(b engine.Boot) bool { return b.BootID == set.BootID }) {
			continue
		}
		kept := store.Addresses{BootID: set.BootID, Ports: map[string][]int{}}
		for _, host := range slices.Sorted(maps.Keys(set.Ports)) {
			for _, port := range slices.Sorted(slices.Values(set.Ports[host])) {
				at := engine.HostPort{Host: host, Port: port}
				if seen[at] || size > addressBytes {
					continue
				}
				if kept.Ports[host] == nil {
					size += len(host)
				}
				seen[at], kept.Ports[host], size = true, append(kept.Ports[host], port), size+portBytes
			}
		}
		if len(kept.Ports) > 0 {
			rec.Addresses = append(rec.Addresses, kept)
		}
	}
}
