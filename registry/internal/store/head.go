package store

import (
	"context"
	"errors"
	"fmt"

	"github.com/google/uuid"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// Format is the version of the stored data that this server writes. Raise it when an
// older server would misread new data, or lose part of it by rewriting a value.
const Format = 3

// head is rewritten, unchanged, by every commit. Its revision is therefore
// that of the last acknowledged write, and its value guards each commit.
type head struct {
	Format int `json:"format"`
	// Epoch is random, so that a wiped etcd cannot pass for the old one.
	Epoch string `json:"epoch"`
}

func parseHead(value string) (h head) {
	if Unpack([]byte(value), &h) != nil {
		return head{}
	}
	return h
}

// FormatOf returns the format in the head's value, or 0 if it has none.
func FormatOf(value string) int { return parseHead(value).Format }

// EpochOf returns the epoch in the head's value.
func EpochOf(value string) string { return parseHead(value).Epoch }

// ErrForeignData and ErrNewerFormat mean that this server must not touch the stored data.
var (
	ErrForeignData = errors.New("another program uses this prefix of etcd")
	ErrNewerFormat = errors.New("the stored data is newer than this kvregistry")
)

// CheckHead returns ErrForeignData or ErrNewerFormat unless this server knows the format in the head's value.
func (k Keys) CheckHead(value []byte) error {
	switch format := FormatOf(string(value)); {
	case format < 1:
		return fmt.Errorf("%w: the key %s was not written by kvregistry", ErrForeignData, k.Head())
	case format > Format:
		return fmt.Errorf("%w: it has format %d, and this one reads only up to format %d. Run a newer kvregistry; nothing was changed",
			ErrNewerFormat, format, Format)
	}
	return nil
}

// ClaimPrefix checks the stored format, or writes the head to an empty etcd.
func (s *Store) ClaimPrefix(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, s.Timeouts.Probe)
	defer cancel()
	key := s.Keys.Head()
	// Read first: a full etcd refuses any transaction that could write.
	resp, err := s.Do(ctx, "list", s.Timeouts.QuickHedge, clientv3.OpGet(key))
	if err != nil {
		return fmt.Errorf("reaching etcd: %w", err)
	}
	if kvs := resp.Get().Kvs; len(kvs) > 0 {
		return s.Keys.CheckHead(kvs[0].Value)
	}
	return s.putHead(ctx, clientv3.Compare(clientv3.CreateRevision(key), "=", 0), uuid.NewString())
}

// Migrate brings data of an older format to Format, unless the head has changed. Each format so far
// only adds fields and keys, so it rewrites the head alone. That fails every later commit of an
// older replica, and makes that replica exit.
func (s *Store) Migrate(ctx context.Context, oldHead string) error {
	ctx, cancel := context.WithTimeout(ctx, s.Timeouts.Step)
	defer cancel()
	return s.putHead(ctx, clientv3.Compare(clientv3.Value(s.Keys.Head()), "=", oldHead), parseHead(oldHead).Epoch)
}

func (s *Store) putHead(ctx context.Context, guard clientv3.Cmp, epoch string) error {
	put := clientv3.OpPut(s.Keys.Head(), pack(head{Format: Format, Epoch: epoch}))
	if _, err := s.Do(ctx, "commit", s.Timeouts.SlowHedge, clientv3.OpTxn([]clientv3.Cmp{guard}, []clientv3.Op{put}, nil)); err != nil {
		return fmt.Errorf("writing %s: %w", s.Keys.Head(), err)
	}
	return nil
}

// IsMigration reports whether Migrate made one head from the other. Nothing else has changed then, so a listing stays valid.
func IsMigration(from, to string) bool {
	old, next := parseHead(from), parseHead(to)
	return old.Epoch == next.Epoch && old.Format < Format && next.Format == Format
}
