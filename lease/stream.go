package lease

import (
	"context"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// stream is one keep-alive stream. The keeper's lock guards it, and is never held for its I/O.
type stream struct {
	close context.CancelFunc
	// outgoing has room for all that may be pending.
	outgoing chan ID
	// pending are in the order of sending, which is that of the answers.
	pending []sending
	// heard is the time of the last answer.
	heard time.Time
}

type sending struct {
	*Renewal
	at time.Time
	// resent says that the renewal has been given to another stream too.
	resent bool
}

func (s *stream) send(r *Renewal, now time.Time) {
	if len(s.pending) == 0 {
		s.heard = now
	}
	r.sent, s.pending = true, append(s.pending, sending{Renewal: r, at: now})
	s.outgoing <- r.entry.id
}

// silence is how long the stream has owed an answer.
func (s *stream) silence(now time.Time) time.Duration {
	if len(s.pending) == 0 {
		return 0
	}
	return now.Sub(s.heard)
}

func (l *lane) open() *stream {
	ctx, cancel := context.WithCancel(l.life)
	s := &stream{close: cancel, outgoing: make(chan ID, fullStream)}
	locked := func(do func(now time.Time)) {
		l.keeper.mu.Lock()
		defer l.keeper.mu.Unlock()
		do(time.Now())
	}
	l.running.Go(func() {
		defer locked(func(now time.Time) { l.drop(s, now) })
		wire, err := l.client.LeaseKeepAlive(ctx)
		if err != nil {
			return
		}
		l.running.Go(func() { write(ctx, wire, s.outgoing) })
		for resp, err := wire.Recv(); err == nil; resp, err = wire.Recv() {
			locked(func(now time.Time) { l.answered(s, int(resp.TTL), now) })
		}
	})
	return s
}

// write ends at its first failure, which the reader then meets too.
func write(ctx context.Context, wire pb.Lease_LeaseKeepAliveClient, ids <-chan ID) {
	for {
		select {
		case id := <-ids:
			if wire.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)}) != nil {
				return
			}
		case <-ctx.Done():
			return
		}
	}
}
