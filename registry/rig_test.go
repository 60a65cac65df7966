package registry_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/google/uuid"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/goleak"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/registry"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var everyRank = engine.Rank{DP: registry.Any, PP: registry.Any, TP: registry.Any, PCP: registry.Any}

// rig is a registry whose etcd the test can also reach.
type rig struct {
	*registry.Registry
	t    *testing.T
	conn *etcd.Conn
}

func newRig(t *testing.T, opts etcd.EmbedOptions) *rig {
	t.Helper()
	t.Parallel()
	opts.Dir = t.TempDir()
	conn, err := etcd.Embed(t.Context(), opts)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(conn.Close)
	return &rig{t: t, conn: conn}
}

func (r *rig) open(opts registry.Options) *rig {
	r.t.Helper()
	var err error
	r.Registry, err = registry.OpenOn(r.t.Context(), r.conn, opts)
	r.check(err)
	r.t.Cleanup(r.Close)
	return r
}

func (r *rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func boot(address engine.Address, payload int) *engine.Registration {
	id := uuid.NewString()
	return &engine.Registration{
		BootID: id, Lease: uuid.NewString(), TTLSeconds: engine.MaxTTL,
		Spec: engine.Spec{Role: engine.Prefill, Model: engine.Model{Name: "m"}},
		Workers: []engine.Worker{{
			Host: "node", Ports: map[string]int{"rpc": 1}, EngineID: id, KVBaseAddrs: []engine.Address{address},
			Payload: make([]byte, payload),
		}},
	}
}

func (r *rig) try(name string, reg *engine.Registration) error {
	r.check(reg.Normalize(engine.Limits{}))
	_, _, err := r.Register(r.t.Context(), "default", name, reg, registry.Caller{Name: "nodes"})
	return err
}

func (r *rig) workers(name string) []engine.Worker {
	r.t.Helper()
	reply, _, err := r.Lookup(r.t.Context(), "default", name, everyRank, registry.LookupOptions{})
	r.check(err)
	var found []engine.Worker
	r.check(json.Unmarshal(reply.Encoded, &found))
	return found
}

func (r *rig) get(name string) registry.Engine {
	r.t.Helper()
	boots, _, err := r.Get("default", registry.Fresh, name)
	r.check(err)
	return boots[0]
}

// footprint is all that the registry has in etcd, apart from its own presence keys, the roster and the events, which have their own bounds.
func (r *rig) footprint() (keys, bytes, leases int) {
	r.t.Helper()
	all, err := r.conn.KV.Get(r.t.Context(), "/", clientv3.WithPrefix())
	r.check(err)
	for _, kv := range all.Kvs {
		key := string(kv.Key)
		if !strings.Contains(key, "/replica/") && !strings.Contains(key, "/events/") && !strings.HasSuffix(key, "/roster") {
			keys, bytes = keys+1, bytes+len(kv.Value)
		}
	}
	list, err := r.conn.Lease.LeaseLeases(r.t.Context(), &pb.LeaseLeasesRequest{})
	r.check(err)
	return keys, bytes, len(list.Leases)
}
