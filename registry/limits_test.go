package registry_test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/uuid"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/registry"
)

var worker = registry.Caller{Name: "nodes"}

func TestNoLoopOfDrainsFillsEtcdForOtherNamespaces(t *testing.T) {
	for name, undo := range map[string]bool{"with a changing reason": false, "and undrains": true} {
		t.Run(name, func(t *testing.T) {
			// Nothing compacts an etcd that is taken for an external one, and whose watch it does not hear of.
			r := newRig(t, etcd.EmbedOptions{QuotaBytes: 8 << 20, Upkeep: time.Hour})
			r.conn = &etcd.Conn{
				KV: r.conn.KV, Lease: r.conn.Lease, Watch: r.conn.Watch, Cluster: r.conn.Cluster, Maintenance: r.conn.Maintenance, Profile: r.conn.Profile,
			}
			r.open(registry.Options{})
			looping, other := boot(1, 0), boot(2, 0)
			looping.Labels = map[string]string{}
			for i := range 40 {
				looping.Labels[fmt.Sprint(i)] = strings.Repeat("x", 1000)
			}
			r.check(r.try("p", looping))
			r.check(other.Normalize(engine.Limits{}))
			_, _, err := r.Register(t.Context(), "other", "p", other, worker)
			r.check(err)

			for i := 0; err == nil && i < 2000; i++ {
				req := engine.DrainRequest{BootID: looping.BootID, Reason: fmt.Sprint(i)}
				_, err = r.Drain(t.Context(), "default", "p", req, worker)
				if undo {
					r.check(err)
					_, err = r.Undrain(t.Context(), "default", "p", req, worker)
				}
			}
			if engine.CodeOf(err) != engine.CodeStoreFull {
				t.Fatalf("the loop ended with %v", err)
			}
			_, err = r.Drain(t.Context(), "other", "p", engine.DrainRequest{}, registry.Caller{Admin: true})
			r.check(err)
		})
	}
}

// olderEtcd stands in for the status of etcd 3.4, which has no quota, or with no size for that of 3.6.0, which needs root.
type olderEtcd struct {
	pb.MaintenanceClient
	size int64
}

func (e olderEtcd) Status(context.Context, *pb.StatusRequest, ...grpc.CallOption) (*pb.StatusResponse, error) {
	if e.size == 0 {
		return nil, rpctypes.ErrGRPCPermissionDenied
	}
	return &pb.StatusResponse{Header: &pb.ResponseHeader{Revision: 2}, DbSize: e.size, DbSizeInUse: e.size}, nil
}

func TestAnEtcdThatReportsNoQuotaHasTheDefault(t *testing.T) {
	for size, want := range map[int64][]string{
		1680 << 20: {"82% of its quota", "never been compacted"}, 2000 << 20: {"no engine can register"}, 0: {"does not tell"},
	} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			r := newRig(t, etcd.EmbedOptions{Upkeep: time.Hour})
			external := *r.conn
			external.Maintenance, external.Profile = olderEtcd{size: size}, etcd.ExternalProfile()
			r.conn = &external
			r.open(registry.Options{})
			for _, text := range want {
				testkit.Eventually(t, "a finding says "+text, func() bool {
					found, _, _ := r.Findings(t.Context(), "default", registry.Fresh)
					return strings.Contains(fmt.Sprint(found), text)
				})
			}
			if err := r.try("p", boot(1, 0)); (engine.CodeOf(err) == engine.CodeStoreFull) != (size == 2000<<20) {
				t.Errorf("a registration got %v", err)
			}
		})
	}
}

func TestRestartsAreChargedForTheHistoryThatTheyRewrite(t *testing.T) {
	const left = 256 << 10
	r := newRig(t, etcd.EmbedOptions{Upkeep: time.Hour})
	actual, nearlyFull := r.conn.Maintenance, *r.conn
	nearlyFull.Maintenance, nearlyFull.Profile = olderEtcd{size: 1920<<20 - left}, etcd.ExternalProfile()
	r.conn = &nearlyFull
	r.open(registry.Options{})
	testkit.Eventually(t, "etcd is measured", func() bool {
		found, _, _ := r.Findings(t.Context(), "default", registry.Fresh)
		return strings.Contains(fmt.Sprint(found), "of its quota")
	})
	for restarts := 0; ; restarts++ {
		err := r.try("p", boot(1, 0))
		if engine.CodeOf(err) == engine.CodeStoreFull && restarts > 0 {
			return
		}
		r.check(err)
		status, err := actual.Status(t.Context(), &pb.StatusRequest{})
		r.check(err)
		if status.DbSizeInUse > 7*left {
			t.Fatalf("%d restarts have taken %d bytes, which is over the namespace's share", restarts, status.DbSizeInUse)
		}
	}
}

// unevenEtcd stands in for the status of a cluster in which one member has a large file, and of one too busy to answer.
type unevenEtcd struct {
	pb.MaintenanceClient
	asked  atomic.Int64
	silent atomic.Bool
}

func (e *unevenEtcd) Status(context.Context, *pb.StatusRequest, ...grpc.CallOption) (*pb.StatusResponse, error) {
	status := &pb.StatusResponse{Header: &pb.ResponseHeader{Revision: 2}, DbSize: 1 << 20, DbSizeInUse: 1 << 20}
	if e.asked.Add(1)%3 == 1 {
		status.DbSize = 2000 << 20
	}
	if e.silent.Load() {
		return nil, rpctypes.ErrGRPCTimeout
	}
	return status, nil
}

func TestTheLargestFileCountsWhicheverMemberAnswersOrNone(t *testing.T) {
	r, members := newRig(t, etcd.EmbedOptions{Upkeep: time.Hour}), new(unevenEtcd)
	external := *r.conn
	external.Maintenance, external.Profile = members, etcd.ExternalProfile()
	r.conn = &external
	r.open(registry.Options{})
	for asked := int64(2); asked < 14; asked++ {
		testkit.Eventually(t, "etcd is asked again", func() bool { return members.asked.Load() >= asked })
		members.silent.Store(asked > 5)
		if found, _, err := r.Findings(t.Context(), "default", registry.Fresh); !strings.Contains(fmt.Sprint(found), "file has grown to 97%") {
			t.Fatalf("at question %d, the findings are %v, %v", asked, found, err)
		}
	}
}

func TestJoiningAnotherTokensBootGivesNoRightToDrainIt(t *testing.T) {
	r := newRig(t, etcd.EmbedOptions{}).open(registry.Options{})
	own, stranger := boot(1, 0), registry.Caller{Name: "stranger"}
	r.check(r.try("p", own))
	for _, provisional := range []bool{true, false} {
		joining := *own
		joining.Lease, joining.Workers, joining.Provisional = uuid.NewString(), nil, provisional
		_, _, err := r.Register(t.Context(), "default", "p", &joining, stranger)
		r.check(err)
		if _, err := r.Drain(t.Context(), "default", "p", engine.DrainRequest{BootID: own.BootID}, stranger); engine.CodeOf(err) != engine.CodeForbidden {
			t.Errorf("got %v", err)
		}
	}
	_, err := r.Drain(t.Context(), "default", "p", engine.DrainRequest{BootID: own.BootID}, worker)
	r.check(err)
}

func TestACrashIsRecordedThoughTheLeaseHasLapsed(t *testing.T) {
	r := newRig(t, etcd.EmbedOptions{}).open(registry.Options{})
	lapsing, replaced, successor := boot(1, 0), boot(2, 0), boot(3, 0)
	lapsing.TTLSeconds = engine.MinTTL
	r.check(r.try("p", lapsing))
	r.check(r.try("q", replaced))
	r.check(r.try("q", successor))
	testkit.Eventually(t, "the lease lapses", func() bool { return r.get("p").Summary().State == engine.Down })
	for _, reg := range []*engine.Registration{lapsing, replaced} {
		r.check(r.EndBoot(t.Context(), "default", reg.Lease, engine.Exit{Reason: engine.ReasonCrashed, Code: new(3)}))
	}
	if b := r.History(r.get("p")).Boots[0]; b.Reason != engine.ReasonCrashed || *b.ExitCode != 3 || r.get("q").Summary().State != engine.Ready {
		t.Errorf("p has ended as %+v, and q is %s", b, r.get("q").Summary().State)
	}
}
