//go:build compat

package compat

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

// fleet uses every feature of the stored format.
type fleet struct {
	namespace                 string
	live, superseded          []boot
	evicted, crashed, drained boot
}

// writeFleet fills the namespace, and a second one whose name begins with it.
func writeFleet(s server, namespace string) fleet {
	f := fleet{namespace: namespace}
	large := newBoot(namespace, "large", "prefill")
	payload := make([]byte, 3<<19) // More than one chunk.
	_, _ = rand.Read(payload)
	large.body["workers"].([]object)[0]["payload"] = payload
	maps.Copy(large.body, object{
		"model": object{"name": "org/model", "revision": "0123", "layers": 4, "kv_heads": 8, "mla": false},
		"kv":    object{"dtype": "bfloat16", "block_size": 16, "layout": "HND", "hash": "h"}, "bootstrap": object{"host": "192.0.2.10", "port": 8998},
		"labels": object{"zone": "東 <a>"}, "extra": object{"served_model_names": []string{"m"}, "big": uint64(1<<64 - 1)},
	})

	wide := newBoot(namespace, "wide", "both") // Its record is large enough to be gzipped.
	workers := make([]object, 1024)
	for i := range workers {
		workers[i] = worker("prefill", i)
	}
	maps.Copy(wide.body, object{"connector": "generic", "parallel": object{"tp": len(workers)}, "workers": workers})

	incomplete, unready, workerless := newBoot(namespace, "incomplete", "prefill"), newBoot(namespace, "unready", "decode"), newBoot(namespace, "workerless", "decode")
	incomplete.body["parallel"], unready.body["ready"] = object{"tp": 2}, false
	maps.Copy(workerless.body, object{"workerless": true, "workers": nil})
	f.drained = newBoot(namespace, "drained", "prefill")
	for _, b := range []boot{large, wide, incomplete, unready, workerless, f.drained, newBoot(namespace, "d", "decode"), newBoot(namespace+"-2", "d", "decode")} {
		f.live = append(f.live, s.register(b))
	}
	s.call(http.StatusOK, http.MethodPut, f.drained.path()+"/drain", object{"reason": "new driver", "sticky": true})

	for range 40 { // The history keeps 32 boots, and only a digest of each earlier one.
		f.superseded = append(f.superseded, s.register(newBoot(namespace, "p", "prefill")))
	}
	f.live = append(f.live, s.register(newBoot(namespace, "p", "prefill")))

	f.evicted, f.crashed = s.register(newBoot(namespace, "evicted", "decode")), s.register(newBoot(namespace, "crashed", "decode"))
	s.call(http.StatusNoContent, http.MethodDelete, f.evicted.path(), nil)
	s.call(http.StatusNoContent, http.MethodDelete, f.crashed.leasePath()+"?reason=crashed", nil)
	return f
}

// read returns all that a server says of the fleet, by path.
func (f fleet) read(s server) object {
	base := "/v1/namespaces/" + f.namespace
	paths := []string{"/v1/namespaces", base + "/engines?state=all", base + "/targets", base + "/plan?producer=p&consumer=d", base + "/handshake?producer=p&consumer=d"}
	for _, b := range append([]boot{f.evicted, f.crashed}, f.live...) {
		paths = append(paths, b.path(), b.path()+"/history", b.path()+"/ranks")
	}
	for _, b := range f.live {
		if b.name != "incomplete" && b.name != "workerless" {
			paths = append(paths, b.path()+"/workers")
		}
	}
	replies := object{}
	for _, path := range paths {
		replies[path] = decode(s.t, s.call(http.StatusOK, http.MethodGet, path, nil))
	}
	return replies
}

// checkWrites sees that a server which did not write the fleet still honours its leases, ended boots and drain.
func (f fleet) checkWrites(s server) {
	for _, b := range f.live {
		renewed := decode(s.t, s.call(http.StatusOK, http.MethodPost, b.leasePath()+"/renew", nil))
		checkSame(s.t, decode(s.t, []byte(`{"ttl_seconds": 300, "seq": 7}`)), renewed)
		// A worker that publishes the same data again must not make its peers drop it.
		before := decode(s.t, s.call(http.StatusOK, http.MethodGet, b.path(), nil))
		checkSame(s.t, object{"engine": before}, decode(s.t, s.call(http.StatusOK, http.MethodPut, b.path(), b.body)))
	}
	for _, b := range f.superseded {
		s.refuses(http.StatusConflict, "superseded", http.MethodPut, b.path(), b.body)
		s.refuses(http.StatusNotFound, "lease_not_found", http.MethodPost, b.leasePath()+"/renew", nil)
	}
	for _, b := range []boot{f.evicted, f.crashed} {
		s.refuses(http.StatusGone, "down", http.MethodPut, b.path(), b.body)
	}
	next := s.register(newBoot(f.namespace, f.drained.name, "prefill"))
	checkSame(s.t, object{"state": "draining", "reason": "new driver"}, decode(s.t, s.call(http.StatusOK, http.MethodGet, next.path(), nil)))
}

// differences lists where today's JSON departs from the release's. It may only add fields.
func differences(at string, released, today any) (found []string) {
	switch want := released.(type) {
	case object:
		got, ok := today.(object)
		if !ok {
			break
		}
		for key := range want {
			if key != "remaining_seconds" { // It counts down.
				found = append(found, differences(at+"."+key, want[key], got[key])...)
			}
		}
		return found
	case []any:
		got, ok := today.([]any)
		if !ok || len(got) != len(want) {
			break
		}
		for i := range want {
			found = append(found, differences(fmt.Sprintf("%s[%d]", at, i), want[i], got[i])...)
		}
		return found
	default:
		if released == today {
			return nil
		}
	}
	return []string{fmt.Sprintf("%s was %.100s, and is %.100s", at, fmt.Sprint(released), fmt.Sprint(today))}
}

func checkSame(t *testing.T, released, today any) {
	t.Helper()
	if found := differences("", released, today); len(found) > 0 {
		t.Errorf("%d differences, among them:\n%s", len(found), strings.Join(found[:min(len(found), 10)], "\n"))
	}
}

func TestTheReplyCheckAllowsOnlyNewFields(t *testing.T) {
	const original = `{"a": [{"b": 18446744073709551615}], "c": {}}`
	checkEdits(t, original, func(edited string) string {
		return strings.Join(differences("", decode(t, []byte(original)), decode(t, []byte(edited))), "\n")
	},
		edit{`{"b"`, `{"new": 1, "b"`, ""},
		edit{`615`, `614`, ".a[0].b was"},
		edit{`}]`, `}, {}]`, ".a was"},
		edit{`, "c": {}`, ``, ".c was"})
}

func TestTheReleasesDataFolderOpensWhole(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		data, tokens := t.TempDir(), filepath.Join(t.TempDir(), "tokens.yaml")
		newToken := func(role, namespace string) string {
			return strings.TrimSpace(output(t, nil, r.binary, "token", "--file", tokens, "--name", role, "--role", role, "--namespace", namespace))
		}
		admin, router := newToken("admin", "*"), newToken("router", "team")
		process, released := serve(t, r.binary, data, "--tokens", tokens)
		released.token = admin
		f := writeFleet(released, "team")
		written := f.read(released)
		if code := process.Terminate(); code != 0 {
			t.Fatalf("the released server exited with %d", code)
		}

		_, today := serve(t, registrytest.Binary(t), data, "--tokens", tokens)
		today.refuses(http.StatusUnauthorized, "unauthenticated", http.MethodGet, f.drained.path(), nil)
		today.token = router
		today.call(http.StatusOK, http.MethodGet, f.drained.path(), nil)
		today.refuses(http.StatusForbidden, "forbidden", http.MethodGet, f.drained.path()+"/workers", nil)
		today.refuses(http.StatusForbidden, "forbidden", http.MethodGet, "/v1/namespaces/team-2/engines", nil)
		today.token = admin
		checkSame(t, written, f.read(today))
		f.checkWrites(today)
	})
}

func TestTheReleasesReplicaWorksBesideTodays(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		cluster, err := testcluster.Start(t.Context(), testcluster.Options{Members: 1, Direct: true})
		testkit.Check(t, err)
		t.Cleanup(cluster.Close)
		start := func(binary string) server {
			replica, err := cluster.StartReplica(t.Context(), binary, "--settle", "0s")
			testkit.Check(t, err)
			return server{t: t, url: replica.URL}
		}
		released, today := start(r.binary), start(registrytest.Binary(t))
		byRelease := writeFleet(released, "by-release")
		checkStoredForms(t, cluster.Members[0].Client)
		checkSame(t, byRelease.read(released), byRelease.read(today))
		byRelease.checkWrites(today)

		byToday := writeFleet(today, "by-today")
		checkSame(t, byToday.read(released), byToday.read(today))
		byToday.checkWrites(released)

		checkTakeovers(t, released, today)
		testkit.Check(t, cluster.Crashed())
	})
}

// checkStoredForms sees that writeFleet does make the release write a gzipped record and a second chunk.
func checkStoredForms(t *testing.T, etcd *clientv3.Client) {
	all, err := etcd.Get(t.Context(), "/kvregistry/", clientv3.WithPrefix())
	testkit.Check(t, err)
	var gzipped, chunked bool
	for _, kv := range all.Kvs {
		gzipped = gzipped || bytes.Contains(kv.Key, []byte("/view/")) && bytes.HasPrefix(kv.Value, []byte("\x1f\x8b"))
		chunked = chunked || bytes.HasSuffix(kv.Key, []byte(".0001"))
	}
	if !gzipped || !chunked {
		t.Errorf("etcd has a gzipped record: %v, and a chunked worker: %v", gzipped, chunked)
	}
}

// checkTakeovers restarts one engine through each replica in turn, while a watch runs on each.
func checkTakeovers(t *testing.T, replicas ...server) {
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Patience)
	defer cancel()
	watches := make([]chan client.Event, len(replicas))
	for i, s := range replicas {
		watches[i] = make(chan client.Event, 64)
		events := enginetest.NewFleet(t, s.url).Watch(ctx, client.Filter{})
		go func() {
			defer close(watches[i])
			for event, err := range events {
				if err == nil && event.Type != engine.EventBookmark {
					watches[i] <- event
				}
			}
		}()
	}
	expect := func(kind string, bootID any) {
		t.Helper()
		for i, watch := range watches {
			if got := <-watch; got.Type != kind || got.Engine.BootID != bootID {
				t.Fatalf("the watch on %s got %+v, want the event %s of boot %q", replicas[i].url, got, kind, bootID)
			}
		}
	}
	expect(engine.EventSnapshot, "")
	last, home := replicas[0].register(newBoot("default", "p", "prefill")), replicas[0]
	expect(engine.EventEngine, last.body["boot_id"])
	for _, s := range slices.Backward(replicas) {
		next := s.register(newBoot("default", "p", "prefill"))
		home.refuses(http.StatusNotFound, "lease_not_found", http.MethodPost, last.leasePath()+"/renew", nil)
		home.refuses(http.StatusConflict, "superseded", http.MethodPut, last.path(), last.body)
		home.refuses(http.StatusConflict, "superseded", http.MethodGet, fmt.Sprint(last.path(), "/workers?boot_id=", last.body["boot_id"]), nil)
		expect(engine.EventDown, last.body["boot_id"])
		expect(engine.EventEngine, next.body["boot_id"])
		last, home = next, s
	}
}
