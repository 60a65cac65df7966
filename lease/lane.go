package lease

import (
	"container/heap"
	"context"
	"slices"
	"sync"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
)

const (
	// usualStreams is how many a lane keeps. A follower forwards each stream's renewals to the leader one at a time.
	usualStreams = 8
	// busyStream is how many unanswered renewals make another stream worth opening, and fullStream how many a stream may have.
	busyStream, fullStream = 16, 512
	// A stream has stalled when it has been silent for two round trips, within these bounds. A frozen member never answers.
	leastStall, mostStall = 250 * time.Millisecond, time.Second
	// deadStream is the silence after which a stream is closed.
	deadStream = 5 * time.Second
)

// lane pipelines renewals on a few long-lived streams, the earliest expiry first. The keeper's lock guards it.
type lane struct {
	keeper  *keeper
	client  pb.LeaseClient
	life    context.Context
	running *sync.WaitGroup
	// observe takes the time of each answer.
	observe func(time.Duration)

	queue     byExpiry
	streams   []*stream
	opened    time.Time
	roundTrip time.Duration
}

func (l *lane) push(r *Renewal, now time.Time) {
	r.queued = true
	heap.Push(&l.queue, r)
	l.dispatch(now)
}

func (l *lane) dispatch(now time.Time) {
	for len(l.queue) > 0 {
		r := l.queue[0]
		if !r.finished() {
			s := l.pick(now)
			if s == nil {
				return
			}
			s.send(r, now)
		}
		r.queued = false
		heap.Pop(&l.queue)
	}
}

// pick returns the answering stream that has least to do, or nil if none has room.
func (l *lane) pick(now time.Time) (best *stream) {
	answering := 0
	for _, s := range l.streams {
		if !l.stalled(s, now) {
			answering++
			if best == nil || len(s.pending) < len(best.pending) {
				best = s
			}
		}
	}
	needsAnother := best == nil || len(best.pending) >= busyStream && answering < usualStreams
	switch {
	case needsAnother && now.Sub(l.opened) >= tick && l.life.Err() == nil:
		l.opened, l.streams = now, append(l.streams, l.open())
		return l.streams[len(l.streams)-1]
	case best != nil && len(best.pending) < fullStream:
		return best
	}
	return nil
}

func (l *lane) stalled(s *stream, now time.Time) bool {
	return s.silence(now) > min(max(2*l.roundTrip, leastStall), mostStall)
}

// review gives the renewals of stalled streams to others, and closes the streams that are dead or spare.
func (l *lane) review(now time.Time) {
	for _, s := range slices.Clone(l.streams) {
		switch {
		case s.silence(now) > deadStream, len(s.pending) == 0 && len(l.streams) > usualStreams:
			l.drop(s, now)
		case l.stalled(s, now):
			l.resend(s, now)
		}
	}
	l.dispatch(now)
}

func (l *lane) drop(s *stream, now time.Time) {
	s.close()
	l.streams = slices.DeleteFunc(l.streams, func(other *stream) bool { return other == s })
	l.resend(s, now)
	s.pending = nil
}

func (l *lane) resend(s *stream, now time.Time) {
	for i := range s.pending {
		if p := &s.pending[i]; !p.resent {
			p.resent = true
			l.keeper.enqueue(p.Renewal, now)
		}
	}
}

// answered takes the answer to a stream's oldest renewal.
func (l *lane) answered(s *stream, ttl int, now time.Time) {
	if len(s.pending) == 0 { // The stream was dropped meanwhile.
		return
	}
	first := s.pending[0]
	s.pending[0] = sending{}
	s.pending, s.heard = s.pending[1:], now
	if !first.finished() {
		l.roundTrip += (now.Sub(first.at) - l.roundTrip) / 4
		l.observe(now.Sub(first.at))
	}
	l.keeper.answered(first.Renewal, ttl, first.at, now)
	l.dispatch(now)
}

// byExpiry is a heap.
type byExpiry []*Renewal

func (q *byExpiry) Len() int           { return len(*q) }
func (q *byExpiry) Swap(i, j int)      { (*q)[i], (*q)[j] = (*q)[j], (*q)[i] }
func (q *byExpiry) Push(r any)         { *q = append(*q, r.(*Renewal)) }
func (q *byExpiry) Less(i, j int) bool { return (*q)[i].before((*q)[j]) }

func (q *byExpiry) Pop() any {
	last := len(*q) - 1
	r := (*q)[last]
	(*q)[last], *q = nil, (*q)[:last]
	return r
}

func (r *Renewal) before(other *Renewal) bool {
	if r.expiry.Equal(other.expiry) {
		return r.asked.Before(other.asked)
	}
	return r.expiry.Before(other.expiry)
}
