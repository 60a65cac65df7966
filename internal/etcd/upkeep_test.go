package etcd

import (
	"errors"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

func TestACrowdedStoreIsCompactedAtOnceAsFarAsTheWatchHasCome(t *testing.T) {
	conn, err := Embed(t.Context(), EmbedOptions{Dir: t.TempDir(), Upkeep: time.Hour})
	testkit.Check(t, err)
	defer conn.Close()
	var revisions []int64
	for range 3 {
		put, err := conn.KV.Put(t.Context(), "key", "value")
		testkit.Check(t, err)
		revisions = append(revisions, put.Header.Revision)
	}
	compacted := func(revision int64) bool {
		_, err := conn.KV.Get(t.Context(), "key", clientv3.WithRev(revision))
		return errors.Is(err, rpctypes.ErrCompacted)
	}
	conn.Followed(revisions[1])
	time.Sleep(3 * upkeepInterval)
	if compacted(revisions[0]) {
		t.Fatal("it was compacted with room to spare")
	}
	conn.Crowded(true)
	testkit.Eventually(t, "the first revision is compacted", func() bool { return compacted(revisions[0]) })
	if compacted(revisions[1]) {
		t.Error("it was compacted beyond the watch")
	}
}
