package lease

import (
	"context"
	"errors"
	"io"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

// streamPool lends keep-alive streams, one renewal at a time. A new stream for
// each renewal costs etcd five times as much, and one shared stream would hold
// every renewal up behind that of an expired lease, which etcd answers only
// once it has revoked it.
type streamPool struct {
	client pb.LeaseClient
	ctx    context.Context
	close  context.CancelFunc
	idle   chan stream
}

type stream struct {
	pb.Lease_LeaseKeepAliveClient
	cancel context.CancelFunc
}

func newStreamPool(client pb.LeaseClient) *streamPool {
	ctx, cancel := context.WithCancel(context.Background())
	return &streamPool{client: client, ctx: ctx, close: cancel, idle: make(chan stream, renewalsAtOnce)}
}

func (p *streamPool) renew(ctx context.Context, id ID) (int64, error) {
	for {
		select {
		case s := <-p.idle:
			// An idle stream may have broken unseen, so its failure proves nothing.
			if ttl, err := p.exchange(ctx, s, id); err == nil || ctx.Err() != nil {
				return ttl, err
			}
		default:
			s, err := p.open(ctx)
			if err != nil {
				return 0, err
			}
			return p.exchange(ctx, s, id)
		}
	}
}

func (p *streamPool) open(ctx context.Context) (stream, error) {
	life, cancel := context.WithCancel(p.ctx)
	defer context.AfterFunc(ctx, cancel)()
	s, err := p.client.LeaseKeepAlive(life)
	if err != nil {
		cancel()
	}
	return stream{s, cancel}, err
}

// exchange returns the stream to the pool only if it answered in time.
func (p *streamPool) exchange(ctx context.Context, s stream, id ID) (int64, error) {
	stop := context.AfterFunc(ctx, s.cancel)
	var resp *pb.LeaseKeepAliveResponse
	err := s.Send(&pb.LeaseKeepAliveRequest{ID: int64(id)})
	if err == nil || errors.Is(err, io.EOF) { // After EOF, Recv has the cause.
		resp, err = s.Recv()
	}
	if stop() && err == nil {
		p.idle <- s // There are never more streams than slots, so this does not block.
		return resp.TTL, nil
	}
	s.cancel()
	return resp.GetTTL(), err
}
