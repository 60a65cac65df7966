package client

import (
	"maps"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// longestRenewal bounds a renewal's timeout, however long the TTL.
const longestRenewal = 5 * time.Second

// renewals asks the servers for one lease. A slow server gets no second request, and keeps its connection:
// giving up and dialling again would add to its load just when it has too much.
type renewals struct {
	*Registration
	servers map[string]*renewalServer
	answers chan renewalAnswer
	hedge   *time.Timer
	// unasked are the servers that this round has yet to try, and failures what the others have said.
	unasked  []string
	failures []reply
	// latest is when the last renewal that was answered was sent.
	latest time.Time
}

type renewalServer struct {
	busy bool
	// slow says that the last renewal took its whole timeout or longer, which doubles the next one's.
	slow      bool
	notBefore time.Time
}

type renewalAnswer struct {
	reply
	sent time.Time
	// publishes is the Registration's count when the renewal was sent.
	publishes int
}

func (r *Registration) keepRenewed() {
	k := &renewals{Registration: r, servers: map[string]*renewalServer{}, answers: make(chan renewalAnswer), hedge: time.NewTimer(0)}
	round := time.NewTimer(jitter(r.interval()))
	// overdue is set while a round has found every server busy.
	overdue := false
	for {
		select {
		case <-r.Done():
			return
		case <-k.hedge.C:
			k.askNext()
			continue
		case answer := <-k.answers:
			k.take(answer)
			if !overdue {
				continue
			}
		case <-round.C:
		}
		round.Reset(jitter(r.interval()))
		overdue = !k.startRound()
	}
}

func (k *renewals) startRound() (asked bool) {
	k.unasked, k.failures = k.client.serversFrom(*k.client.preferred.Load()), nil
	maps.DeleteFunc(k.servers, func(url string, s *renewalServer) bool { return !s.busy && !slices.Contains(k.unasked, url) })
	return k.askNext()
}

// askNext sends a renewal to the round's next server that may have one. All are asked within one interval, however many hang.
func (k *renewals) askNext() (asked bool) {
	k.mu.Lock()
	publishes, ttl := k.publishes, k.ttl
	k.mu.Unlock()
	for ; publishes > 0 && len(k.unasked) > 0 && !asked; k.unasked = k.unasked[1:] {
		url := k.unasked[0]
		if k.servers[url] == nil {
			k.servers[url] = new(renewalServer)
		}
		s := k.servers[url]
		if s.busy || time.Now().Before(s.notBefore) {
			continue
		}
		req := k.client.renewal(k.lease)
		req.timeout, s.busy, asked = renewalTimeout(ttl), true, true
		if s.slow {
			req.timeout *= 2
		}
		k.hedge.Reset(engine.RenewalInterval(ttl) / time.Duration(len(k.client.servers())))
		k.running.Go(func() {
			sent := time.Now()
			select {
			case k.answers <- renewalAnswer{k.client.attempt(k.ctx, url, req), sent, publishes}:
			case <-k.Done():
			}
		})
	}
	return asked
}

// renewalTimeout leaves time for one more try, in case the connection has died in silence.
func renewalTimeout(ttl time.Duration) time.Duration { return min(ttl/2, longestRenewal) }

func (k *renewals) take(answer renewalAnswer) {
	k.mu.Lock()
	timeout := renewalTimeout(k.ttl)
	k.mu.Unlock()
	// A longer pause than the timeout would cost the lease, whoever asks for it.
	*k.servers[answer.server] = renewalServer{
		slow: time.Since(answer.sent) >= timeout, notBefore: time.Now().Add(min(answer.retryAfter, timeout)),
	}
	switch {
	case answer.sent.Before(k.latest):
	case !shouldFailOver(answer.err):
		k.client.preferred.Store(&answer.server)
		k.latest, k.unasked = answer.sent, nil
		k.renewed(answer.reply, answer.publishes)
	default:
		k.failures = append(k.failures, answer.reply)
		if !k.askNext() {
			k.renewed(bestFallback(k.failures), answer.publishes)
		}
	}
}
