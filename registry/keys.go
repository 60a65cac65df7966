package registry

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/lease"
)

// keyspace is the registry's prefix in etcd. docs/architecture.md describes the layout.
type keyspace string

// The kinds of watched key.
const (
	kindHead    = "head"
	kindRecord  = "engine"
	kindFence   = "fence"
	kindHolding = "lease"
	kindBeacon  = "replica"
)

// ref names an engine.
type ref struct{ namespace, name string }

func (r ref) String() string { return r.namespace + "/" + r.name }

func (k keyspace) watched() string { return string(k) + "/view/" }

func (k keyspace) head() string { return k.watched() + kindHead }

func (k keyspace) record(r ref) string { return k.watched() + kindRecord + "/" + r.String() }

func (k keyspace) fence(r ref) string { return k.watched() + kindFence + "/" + r.String() }

func (k keyspace) holding(id lease.ID) string { return k.watched() + kindHolding + "/" + idText(id) }

func (k keyspace) beacon(id lease.ID) string { return k.watched() + kindBeacon + "/" + idText(id) }

// bulk is the prefix of all the worker data under one lease.
func (k keyspace) bulk(id lease.ID) string { return string(k) + "/bulk/" + idText(id) + "/" }

// batch is the prefix of the worker data of one registration.
func (k keyspace) batch(h *holding) string { return k.bulk(h.id) + h.Batch + "/" }

func (k keyspace) chunk(h *holding, worker, chunk int) string {
	return fmt.Sprintf("%s%06x.%04x", k.batch(h), worker, chunk)
}

// split returns a watched key's kind, and what follows it.
func (k keyspace) split(key []byte) (kind, rest string) {
	kind, rest, _ = strings.Cut(string(key[len(k.watched()):]), "/")
	return kind, rest
}

func idText(id lease.ID) string { return strconv.FormatInt(int64(id), 16) }

func parseID(text string) lease.ID {
	id, _ := strconv.ParseInt(text, 16, 64) // A foreign key gives 0, which is no lease.
	return lease.ID(id)
}

func parseRef(text string) ref {
	namespace, name, _ := strings.Cut(text, "/")
	return ref{namespace, name}
}
