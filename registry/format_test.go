package registry_test

import (
	"strings"
	"testing"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
	"github.com/kvregistry/kvregistry/registry"
)

func TestNewerOrForeignDataIsRefusedAndLeftAlone(t *testing.T) {
	for head, want := range map[string]string{
		`{"format":99,"epoch":"x"}`: "has format 99", "something else": "not written by kvregistry",
	} {
		t.Run(want, func(t *testing.T) {
			r := newRig(t, etcd.EmbedOptions{}).open(registry.Options{})
			r.putHead(head)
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

const (
	headKey   = "/kvregistry/view/head"
	olderHead = `{"format":2,"epoch":"x"}`
	todayHead = `{"format":3,"epoch":"x"}`
)

func (r *rig) putHead(value string) {
	r.t.Helper()
	_, err := r.conn.KV.Put(r.t.Context(), headKey, value)
	r.check(err)
}

func (r *rig) head() string {
	r.t.Helper()
	got, err := r.conn.KV.Get(r.t.Context(), headKey)
	r.check(err)
	return string(got.Kvs[0].Value)
}

func TestAnOlderFormatIsMigratedAtTheStartAndAfterARestore(t *testing.T) {
	r := newRig(t, etcd.EmbedOptions{})
	r.putHead(olderHead)
	r.open(registry.Options{})
	if head := r.head(); head != todayHead {
		t.Errorf("after the start the head is %s", head)
	}
	r.check(r.try("p", boot(1, 0)))
	r.putHead(olderHead)
	testkit.Eventually(t, "the head is migrated again", func() bool { return r.head() == todayHead })
	r.check(r.try("q", boot(2, 0)))
}

func TestAFullEtcdOfAnOlderFormatIsServedAndMigratedByTheFirstWrite(t *testing.T) {
	t.Parallel()
	cluster, err := testcluster.Start(t.Context(), testcluster.Options{Members: 1, Direct: true})
	testkit.Check(t, err)
	t.Cleanup(cluster.Close)
	conn, err := etcd.Dial(t.Context(), etcd.DialOptions{Endpoints: []string{cluster.Members[0].Addr}})
	testkit.Check(t, err)
	t.Cleanup(conn.Close)
	r, running := &rig{t: t, conn: conn}, boot(1, 0)
	setAlarm := func(action pb.AlarmRequest_AlarmAction) {
		_, err := conn.Maintenance.Alarm(t.Context(), &pb.AlarmRequest{Action: action, Alarm: pb.AlarmType_NOSPACE, MemberID: 1})
		r.check(err)
	}
	<-r.open(registry.Options{}).Loaded()
	r.check(r.try("p", running))
	r.Close()
	r.putHead(olderHead)
	setAlarm(pb.AlarmRequest_ACTIVATE)

	r.open(registry.Options{})
	testkit.Eventually(t, "the lease is renewed", func() bool {
		_, err := r.Renew(t.Context(), "default", running.Lease)
		return err == nil
	})
	drain := func() error {
		_, err := r.Drain(t.Context(), "default", "p", engine.DrainRequest{}, registry.Caller{Admin: true})
		return err
	}
	if err := drain(); engine.CodeOf(err) != engine.CodeStoreFull || r.head() != olderHead {
		t.Errorf("a write got %v, and the head is %s", err, r.head())
	}
	setAlarm(pb.AlarmRequest_DEACTIVATE)
	r.check(drain())
	if head := r.head(); head != todayHead {
		t.Errorf("after a write the head is %s", head)
	}
}
