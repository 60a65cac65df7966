package testcluster

import (
	"context"
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// The fault tests prove nothing unless the faults do what they say.
func TestFaultsTakeEffect(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	_, err := testkit.EtcdBinary()
	must(err)
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	c, err := Start(ctx, Options{Flags: []string{"--quota-backend-bytes", "4194304"}})
	must(err)
	defer c.Close()
	put := func(value string) error {
		leader, err := c.Leader(ctx)
		must(err)
		_, err = leader.Client.Put(ctx, "key", value)
		return err
	}
	expect := func(want string) {
		t.Helper()
		must(c.StartEtcd(ctx))
		resp, err := c.Members[0].Client.Get(ctx, "key")
		must(err)
		got := ""
		for _, kv := range resp.Kvs {
			got = string(kv.Value)
		}
		if got != want {
			t.Fatalf("the key holds %q, want %q", got, want)
		}
	}

	must(put("saved"))
	expect("saved")
	snapshot, err := c.Save(ctx)
	must(err)

	old, err := c.Leader(ctx)
	must(err)
	c.Isolate(old)
	if next, err := c.Leader(ctx); err != nil || next == old {
		t.Fatalf("the isolated leader was not replaced: %v", err)
	}
	c.Heal()
	expect("saved")

	must(c.FillQuota(ctx))
	if err := put("refused"); !errors.Is(err, rpctypes.ErrNoSpace) {
		t.Fatalf("a full etcd answered %v", err)
	}
	must(c.FreeQuota(ctx))
	must(put("later"))
	c.KillEtcd()
	expect("later")

	must(c.Restore(snapshot))
	expect("saved")
	must(c.Wipe())
	expect("")
	must(c.Crashed())
}
