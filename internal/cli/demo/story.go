package demo

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// heard is something that a client learned, and when.
type heard[T any] struct {
	news T
	at   time.Time
}

type inbox[T any] chan heard[T]

func (in inbox[T]) put(news T) {
	select {
	case in <- heard[T]{news, time.Now()}:
	default: // Somebody else is filling the registry; the story needs only its own few events.
	}
}

func (in inbox[T]) await(ctx context.Context, what string, wanted func(T) bool) (heard[T], error) {
	for {
		select {
		case h := <-in:
			if wanted(h.news) {
				return h, nil
			}
		case <-ctx.Done():
			return heard[T]{}, fmt.Errorf("waiting for %s: %w", what, ctx.Err())
		}
	}
}

// story has the two audiences of a restart: a router's table and a decoder's peer cache.
type story struct {
	*stage
	prefill, decode standIn
	changes         inbox[engine.Summary]
	drops           inbox[client.Drop]
	peers           *client.PeerCache
	since           time.Time
	lines           []heard[string]
}

func (s *stage) tell(ctx context.Context) error {
	t := &story{
		stage:   s,
		prefill: nixl("prefill-0", engine.Prefill, qwen("b968826"), 2, 10),
		decode:  nixl("decode-0", engine.Decode, qwen("b968826"), 4, 20),
		changes: make(inbox[engine.Summary], 64), drops: make(inbox[client.Drop], 64),
	}
	table := s.client.NewTable(client.TableOptions{OnChange: t.changes.put})
	defer table.Close()
	t.peers = s.client.NewPeerCache(client.PeerCacheOptions{OnDrop: t.drops.put})
	defer t.peers.Close()
	if err := table.Wait(ctx); err != nil {
		return err
	}
	s.say("The engines are stand-ins: real processes with leases, but no model and no GPU.")
	s.say("The router's table and the decoder's peer cache run in this process.")
	s.say("Times count from the start of each step, and include starting its processes.")
	first, err := t.start(ctx)
	if err != nil {
		return err
	}
	if err := t.restart(ctx, first); err != nil {
		return err
	}
	return t.die(ctx)
}

func (t *story) start(ctx context.Context) (bootID string, err error) {
	defer t.endStep()
	t.prefill.ttl = 30
	t.say("\n1. Start prefill-0 and decode-0.")
	t.since = time.Now()
	for _, e := range []standIn{t.prefill, t.decode} {
		if _, err := t.boot(e); err != nil {
			return "", err
		}
		if err := t.routerHears(ctx, e.name, engine.Ready); err != nil {
			return "", err
		}
	}
	return t.decoderShakesHands(ctx)
}

func (t *story) restart(ctx context.Context, oldBoot string) (err error) {
	defer t.endStep()
	t.say("\n2. Kill -9 prefill-0 (pid %d) and restart it on the same host and ports.", t.engines[t.prefill.name].pid())
	t.say("   Its old lease of %d s is still live, and nobody waits for it.", t.prefill.ttl)
	t.prefill.ttl, t.since = 3, time.Now()
	if _, err := t.boot(t.prefill); err != nil {
		return err
	}
	if err := errors.Join(t.routerHears(ctx, t.prefill.name, engine.Down), t.routerHears(ctx, t.prefill.name, engine.Ready), t.decoderDrops(ctx)); err != nil {
		return err
	}
	if _, err := t.decoderShakesHands(ctx); err != nil {
		return err
	}
	_, _, err = t.client.Lookup(ctx, client.LookupQuery{Name: t.prefill.name, Conditions: client.Conditions{BootID: oldBoot}})
	if engine.CodeOf(err) != engine.CodeSuperseded {
		return errors.Join(errors.New("a lookup of the old boot was not refused as superseded"), err)
	}
	t.line(time.Now(), "decoder", "asks for boot %.8s again, and is refused: %s", oldBoot, engine.CodeOf(err))
	return nil
}

func (t *story) die(ctx context.Context) error {
	defer t.endStep()
	t.say("\n3. Kill -9 prefill-0 (pid %d) and leave it dead. This time its lease is %d s.", t.engines[t.prefill.name].pid(), t.prefill.ttl)
	t.since = time.Now()
	t.kill(t.prefill.name)
	return errors.Join(t.routerHears(ctx, t.prefill.name, engine.Down), t.decoderDrops(ctx))
}

func (t *story) routerHears(ctx context.Context, name string, state engine.State) error {
	h, err := t.changes.await(ctx, fmt.Sprint(name, " to be ", state), func(s engine.Summary) bool { return s.Name == name && s.State == state })
	if err != nil {
		return err
	}
	if state == engine.Down {
		t.line(h.at, "router", "%s boot %.8s is down: %s", name, h.news.BootID, h.news.Reason)
	} else {
		t.line(h.at, "router", "%s boot %.8s is %s", name, h.news.BootID, state)
	}
	return nil
}

func (t *story) decoderDrops(ctx context.Context) error {
	h, err := t.drops.await(ctx, "the decoder to drop its peer", func(client.Drop) bool { return true })
	if err == nil {
		t.line(h.at, "decoder", "drops boot %.8s and its KV at %v", h.news.Engine.BootID, h.news.Workers[0].KVBaseAddrs[0])
	}
	return err
}

func (t *story) decoderShakesHands(ctx context.Context) (bootID string, err error) {
	const tp = 3
	peer, err := t.peers.Handshake(ctx, client.HandshakeQuery{Producer: t.prefill.name, Consumer: t.decode.name, TP: tp})
	if err != nil {
		return "", err
	}
	defer peer.Release()
	w := peer.Workers[0]
	t.line(time.Now(), "decoder", "tp %d reads boot %.8s, tp %d, KV at %v", tp, peer.Engine.BootID, w.Rank.TP, w.KVBaseAddrs[0])
	return peer.Engine.BootID, nil
}

func (t *story) line(at time.Time, who, format string, args ...any) {
	t.lines = append(t.lines, heard[string]{fmt.Sprintf("%-7s  %s", who, fmt.Sprintf(format, args...)), at})
}

// endStep prints a step's lines in the order in which the two audiences heard them.
func (t *story) endStep() {
	slices.SortStableFunc(t.lines, func(a, b heard[string]) int { return a.at.Compare(b.at) })
	for _, l := range t.lines {
		t.say("   %5d ms  %s", l.at.Sub(t.since).Milliseconds(), l.news)
	}
	t.lines = nil
}
