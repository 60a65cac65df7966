package registry_test

import (
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/registry"
)

func TestNewerOrForeignDataIsRefusedAndLeftAlone(t *testing.T) {
	for head, want := range map[string]string{`{"format":99,"epoch":"x"}`: "has format 99", "something else": "--etcd-prefix"} {
		t.Run(want, func(t *testing.T) {
			r := newRig(t, etcd.EmbedOptions{}).open(registry.Options{})
			_, err := r.conn.KV.Put(t.Context(), "/kvregistry/view/head", head)
			r.check(err)
			_, starting := registry.OpenOn(t.Context(), r.conn, registry.Options{})
			for _, err := range []error{<-r.Failed(), starting} {
				if err == nil || !strings.Contains(err.Error(), want) {
					t.Errorf("got %v", err)
				}
			}
			if err := r.try("p", boot(1, 0)); engine.CodeOf(err) != engine.CodeUnavailable {
				t.Errorf("a write got %v", err)
			}
			if keys, bytes, _ := r.footprint(); keys != 1 || bytes != len(head) {
				t.Errorf("etcd has %d keys and %d bytes", keys, bytes)
			}
		})
	}
}

var recordFormat = flag.String("record-format", "", "write a `file` of today's stored format, for a new format version")

// stored is a copy of etcd's keys, and what a registry made of them.
type stored struct {
	Keys   []storedKey
	Read   map[string]reading
	Events []string
}

type storedKey struct {
	Key   string
	Value []byte
	Lease int64
}

type reading struct {
	Summary engine.Summary
	History engine.History
	Workers []engine.Worker
}

const (
	storedLease = "c1d2a7f0-3e55-4a8e-8a0b-5b1f0c9e7d42"
	storedBoot  = "7b0c6a1e-52f4-4c0b-9d53-0f6f3d6f2a11"
	forever     = 200 * 365 * 24 * time.Hour
)

func (r *rig) readAll() map[string]reading {
	boots, _, err := r.Engines("default", registry.Filter{States: engine.States()}, registry.Fresh)
	r.check(err)
	all := map[string]reading{}
	for _, b := range boots {
		one := reading{History: r.History(b)}
		r.check(json.Unmarshal(b.JSON(), &one.Summary))
		if b.Summary().State != engine.Down && !b.Summary().Provisional {
			one.Workers = r.workers(b.Summary().Name)
		}
		all[b.Summary().Name] = one
	}
	return all
}

// readEvents sorts them, as a copy of the keys has other revisions.
func (r *rig) readEvents() (events []string) {
	page, _, err := r.Events("default", registry.EventQuery{}, registry.Fresh)
	r.check(err)
	for _, event := range page.Events {
		text, err := json.Marshal(event)
		r.check(err)
		events = append(events, string(text))
	}
	slices.Sort(events)
	return events
}

// The files were written by earlier builds, and are never written again.
func TestEveryStoredFormatOpens(t *testing.T) {
	if *recordFormat != "" {
		record(newRig(t, etcd.EmbedOptions{}).open(registry.Options{}), *recordFormat)
		return
	}
	for _, file := range []string{"format-1.json", "format-2.json"} {
		t.Run(file, func(t *testing.T) {
			r := newRig(t, etcd.EmbedOptions{})
			data, err := os.ReadFile("testdata/" + file)
			r.check(err)
			var s stored
			r.check(json.Unmarshal(data, &s))
			granted := map[int64]bool{0: true}
			for _, k := range s.Keys {
				if !granted[k.Lease] {
					_, err := r.conn.Lease.LeaseGrant(t.Context(), &pb.LeaseGrantRequest{ID: k.Lease, TTL: engine.MaxTTL})
					r.check(err)
					granted[k.Lease] = true
				}
				_, err := r.conn.KV.Put(t.Context(), k.Key, string(k.Value), clientv3.WithLease(clientv3.LeaseID(k.Lease)))
				r.check(err)
			}
			r.open(registry.Options{Retention: forever})
			got, err := json.Marshal(r.readAll())
			r.check(err)
			var read map[string]reading
			r.check(json.Unmarshal(got, &read))
			for _, e := range s.Read { // Builds of format 1 stored it, but left it out of the history.
				e.History.Boots[0].Revision = e.Summary.Model.Revision
			}
			if diff := cmp.Diff(s.Read, read); diff != "" || len(read) < 3 {
				t.Errorf("%d engines, with these differences: %s", len(read), diff)
			}
			if diff := cmp.Diff(s.Events, r.readEvents()); diff != "" {
				t.Errorf("the stored events: %s", diff)
			}
			if renewed, err := r.Renew(t.Context(), "default", storedLease); err != nil || renewed.Seq != 7 {
				t.Errorf("the stored lease: %v, %v", renewed, err)
			}
			old := boot(1, 0)
			old.BootID = storedBoot
			if err := r.try("restarted", old); engine.CodeOf(err) != engine.CodeSuperseded {
				t.Errorf("the stored fence: %v", err)
			}
		})
	}
}

func record(r *rig, file string) {
	first, second, wide := boot(1, 0), boot(1<<64-1, 9), boot(3, 0)
	first.BootID, second.Lease, second.Seq = storedBoot, storedLease, 7
	second.Spec = engine.Spec{
		Role: engine.Both, Connector: engine.Mooncake, Endpoint: "http://[2001:db8::1]:8100", Bootstrap: &engine.HostPort{Host: "node", Port: 8998},
		Model: engine.Model{Name: "org/m", Revision: "r", Layers: 4, KVHeads: 8, MLA: new(false)}, KV: engine.KV{DType: "fp8", BlockSize: 16, Layout: "HND", Hash: "h", Fabric: "ib0"},
		Parallel: engine.Parallel{PPLayers: []int{4}, DPOffset: 2}, Features: []string{"replicated_heads"}, Extra: []byte(`{"k":1}`), Labels: map[string]string{"zone": "a"},
	}
	wide.Labels = map[string]string{} // large enough to be stored compressed
	for i := range 64 {
		wide.Labels[fmt.Sprint(i)] = strings.Repeat("x", 1024)
	}
	r.check(r.try("restarted", first))
	r.check(r.try("restarted", second))
	_, err := r.Drain(r.t.Context(), "default", "restarted", engine.DrainRequest{Reason: "why", Sticky: true}, registry.Caller{Name: "ops", Admin: true})
	r.check(err)
	wide.Workers[0].Host = "cordoned"
	r.check(r.try("wide", wide))
	_, err = r.Cordon(r.t.Context(), "default", "cordoned", engine.CordonRequest{Reason: "why"}, registry.Caller{Name: "ops", Admin: true})
	r.check(err)
	r.check(r.try("evicted", boot(2, 0)))
	r.check(r.Evict(r.t.Context(), "default", "evicted", ""))
	crashed, starting := boot(4, 0), boot(5, 0)
	starting.Workers, starting.Provisional, starting.Warnings = nil, true, []string{"slow"}
	r.check(r.try("starting", crashed))
	r.check(r.EndBoot(r.t.Context(), "default", crashed.Lease, engine.Exit{Reason: engine.ReasonCrashed, Code: new(137), Signal: "SIGKILL"}))
	r.check(r.try("starting", starting))
	all, err := r.conn.KV.Get(r.t.Context(), "/", clientv3.WithPrefix())
	r.check(err)
	s := stored{Read: r.readAll(), Events: r.readEvents()}
	for _, kv := range all.Kvs {
		s.Keys = append(s.Keys, storedKey{string(kv.Key), kv.Value, kv.Lease})
	}
	data, err := json.Marshal(s)
	r.check(err)
	r.check(os.WriteFile(file, append(data, '\n'), 0o644))
}
