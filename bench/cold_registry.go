package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// replicaSet is the replicas of a cold fleet, on one etcd.
type replicaSet []*registry

func (b *bench) startReplicaSet(ctx context.Context) (set replicaSet) {
	store := b.startEtcd(ctx, oneMember)
	for range 3 {
		set = append(set, b.startRegistry(ctx, store))
	}
	return set
}

// start starts a fleet whose processes are whole nodes or else single ranks.
func (set replicaSet) start(ctx context.Context, b *bench, nodes bool) *coldFleet {
	templates := map[bool][]*template{}
	for decodes, role := range map[bool]engine.Role{false: engine.Prefill, true: engine.Decode} {
		templates[decodes] = shape{role: role, leasePerWorker: !nodes, ttl: engine.DefaultTTL}.templates(b.secret)
	}
	return b.startColdFleet(ctx, b.coldEngines(), len(templates[false]), func(of boot, decodes bool, part int) member {
		return &registryMember{set: set, replica: rand.N(len(set)), template: templates[decodes][part], boot: of, part: part, node: nodes}
	})
}

func (b *bench) coldEngines() int { return 2 * b.scaled(1024, peersInUse) }

// expiries are all false, since no member stops renewing.
func (set replicaSet) expiries(f *coldFleet) string {
	return count(max(must(metric(set[0].address, "kvregistry_lease_expiries_total")), float64(f.lost.Load()))) + " false expiries"
}

// registryMember stays with one replica for as long as that answers, as the benchmark has too few files for a connection to each.
type registryMember struct {
	set      replicaSet
	replica  int
	conn     conn
	template *template
	boot     boot
	part     int
	node     bool
}

func (m *registryMember) close() { m.conn.close() }

// ask turns a failure, a refusal for load and a stale answer into a laterError.
func (m *registryMember) ask(request []byte) (r reply, err error) {
	for range m.set {
		m.conn.address = m.set[m.replica].address
		r, err = m.conn.do(request)
		if err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
		m.replica = (m.replica + 1) % len(m.set)
	}
	if err != nil || errors.Is(r.failure(), errShed) {
		return r, laterError(max(r.retryAfter, time.Second))
	}
	return r, nil
}

func (m *registryMember) register(context.Context) error {
	r, err := m.ask(m.template.fill(nil, m.boot))
	if got, _ := bootIn(r.body); err == nil && (r.status != http.StatusOK || got != m.boot) {
		return fmt.Errorf("wrong answer to a registration: %d %.200s", r.status, r.body)
	}
	return err
}

func (m *registryMember) renew(context.Context) (held bool, err error) {
	r, err := m.ask(request(http.MethodPost, namespacePath+"/leases/"+m.boot.lease(m.part)+"/renew", m.set[0].secret, nil))
	if err != nil || r.status == http.StatusNotFound {
		return false, err
	}
	return true, r.failure()
}

func (m *registryMember) meet(_ context.Context, prefills []int, until time.Time) ([]int, error) {
	// A real client renews beside its other requests. This one must hang up on a slow one instead.
	m.conn.deadline = until.Add(2 * time.Second)
	defer func() { m.conn.deadline = time.Time{} }()
	if m.node {
		return m.fetchAll(prefills)
	}
	prefill, wait := boot{engine: prefills[0]}, max(time.Until(until), 0).Round(time.Millisecond)
	r, err := m.ask(m.set[0].get(
		fmt.Sprintf("/handshake?producer=%s&consumer=%s&tp=%d&lean=true&wait=%v", prefill.name(), m.boot.name(), m.part, wait)))
	if err != nil || r.status == http.StatusNotFound || r.status == http.StatusConflict || r.status == http.StatusGone {
		return prefills, err
	}
	return prefills[1:], errors.Join(r.failure(), checkHandshake(r.body, prefill, 1))
}

func (m *registryMember) fetchAll(prefills []int) (left []int, err error) {
	defer func() { m.conn.body = nil }() // Half a megabyte for each node would measure this program's collector.
	r, err := m.ask(m.set[0].lookups(prefills))
	if err != nil {
		return prefills, err
	}
	results, err := splitLookups(r.body, len(prefills))
	if err := errors.Join(r.failure(), err); err != nil {
		return nil, err
	}
	return leftToMeet(prefills, results)
}

// leftToMeet checks the results that there are.
func leftToMeet(prefills []int, results [][]byte) (left []int, err error) {
	for i, prefill := range prefills {
		if results[i] == nil {
			left = append(left, prefill)
		} else if err := (boot{engine: prefill}).checkWorkers(results[i], engineWorkers); err != nil {
			return nil, err
		}
	}
	if len(left) > 0 {
		return left, laterError(jitter(askAgain))
	}
	return nil, nil
}
