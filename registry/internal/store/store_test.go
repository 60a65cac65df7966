package store_test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

var at = store.Ref{Namespace: "ns", Name: "p"}

func open(t *testing.T) (s *store.Store, head string) {
	t.Parallel()
	conn, err := etcd.Embed(t.Context(), etcd.EmbedOptions{Dir: t.TempDir()})
	testkit.Check(t, err)
	t.Cleanup(conn.Close)
	s = store.New(conn, "/k/")
	t.Cleanup(s.Leases.Close)
	testkit.Check(t, s.ClaimPrefix(t.Context()))
	resp, err := s.KV.Get(t.Context(), "/k/view/head")
	testkit.Check(t, err)
	return s, string(resp.Kvs[0].Value)
}

func TestACommitNeedsTheHeadAndTheFenceThatItSaw(t *testing.T) {
	s, head := open(t)
	commit := func(head string, fence int64) int64 {
		revision, err := s.Commit(t.Context(), head, at, fence, &store.Change{})
		testkit.Check(t, err)
		return revision
	}
	fence := commit(head, 0)
	if fence == 0 || commit(head, 0) != 0 || commit("another epoch", fence) != 0 || commit(head, fence) == 0 {
		t.Error("a commit won or lost against its guards")
	}
}

func TestLargeDataIsThereWholeOrNotAtAll(t *testing.T) {
	s, head := open(t)
	encoded := bytes.Repeat([]byte("0123456789"), 300_000)
	l := &store.LeaseRecord{Workers: []store.WorkerMeta{{Digest: store.DigestOf(encoded), Size: len(encoded)}}}
	l.Link(1, 0)
	grant := func() {
		_, err := s.Leases.Grant(t.Context(), l.ID, 60)
		testkit.Check(t, err)
	}
	stage := func() *store.Change {
		data, err := s.Stage(t.Context(), l, [][]byte{encoded})
		testkit.Check(t, err)
		return &store.Change{Lease: l, Data: data}
	}
	var got []byte
	read := func() error {
		return s.ReadWorkers(t.Context(), []*store.WorkerMeta{&l.Workers[0]}, func(_ int, worker []byte) { got = worker })
	}

	grant()
	lost := stage()
	testkit.Check(t, s.Revoke(t.Context(), l.ID))
	grant()
	if _, err := s.Commit(t.Context(), head, at, 0, lost); !errors.Is(err, store.ErrRestage) || !errors.Is(read(), store.ErrDataGone) {
		t.Fatalf("a commit of data that went with its lease got %v", err)
	}
	revision, err := s.Commit(t.Context(), head, at, 0, stage())
	testkit.Check(t, errors.Join(err, read()))
	if revision == 0 || !bytes.Equal(got, encoded) {
		t.Errorf("revision %d has %d bytes", revision, len(got))
	}
}
