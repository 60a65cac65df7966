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

// event is something that a client learned, and when.
type event[T any] struct {
	value T
	at    time.Time
}

type eventQueue[T any] chan event[T]

func (q eventQueue[T]) put(value T) {
	select {
	case q <- event[T]{value, time.Now()}:
	default: // Somebody else is filling the registry; the scenario needs only its own few events.
	}
}

func (q eventQueue[T]) await(ctx context.Context, what string, wanted func(T) bool) (event[T], error) {
	for {
		select {
		case h := <-q:
			if wanted(h.value) {
				return h, nil
			}
		case <-ctx.Done():
			return event[T]{}, fmt.Errorf("waiting for %s: %w", what, ctx.Err())
		}
	}
}

// scenario restarts and kills a prefill engine, and follows that in a router's table and a decoder's peer cache.
type scenario struct {
	*runner
	prefill, decode standIn
	changes         eventQueue[engine.Summary]
	drops           eventQueue[client.Drop]
	peers           *client.PeerCache
	since           time.Time
	lines           []event[string]
}

func (s *runner) runScenario(ctx context.Context) error {
	t := &scenario{
		runner:  s,
		prefill: nixl("prefill-0", engine.Prefill, qwen("b968826"), 2, 10),
		decode:  nixl("decode-0", engine.Decode, qwen("b968826"), 4, 20),
		changes: make(eventQueue[engine.Summary], 64), drops: make(eventQueue[client.Drop], 64),
	}
	table := s.client.NewTable(client.TableOptions{OnChange: t.changes.put})
	defer table.Close()
	t.peers = s.client.NewPeerCache(client.PeerCacheOptions{OnDrop: t.drops.put})
	defer t.peers.Close()
	if err := table.Wait(ctx); err != nil {
		return err
	}
	s.printLine("The engines are stand-ins: real processes with leases, but no model and no GPU.")
	s.printLine("The router's table and the decoder's peer cache run in this process.")
	s.printLine("Times count from the start of each step, and include starting its processes.")
	first, err := t.start(ctx)
	if err != nil {
		return err
	}
	if err := t.restart(ctx, first); err != nil {
		return err
	}
	return t.expire(ctx)
}

func (t *scenario) start(ctx context.Context) (bootID string, err error) {
	defer t.endStep()
	t.prefill.ttl = 30
	t.printLine("\n1. Start prefill-0 and decode-0.")
	t.since = time.Now()
	for _, e := range []standIn{t.prefill, t.decode} {
		if _, err := t.boot(e); err != nil {
			return "", err
		}
		if err := t.awaitState(ctx, e.name, engine.Ready); err != nil {
			return "", err
		}
	}
	return t.handshake(ctx)
}

func (t *scenario) restart(ctx context.Context, oldBoot string) (err error) {
	defer t.endStep()
	t.printLine("\n2. Kill -9 prefill-0 (pid %d) and restart it on the same host and ports.", t.engines[t.prefill.name].pid())
	t.printLine("   Its old lease of %d s is still live, and nobody waits for it.", t.prefill.ttl)
	t.prefill.ttl, t.since = 3, time.Now()
	if _, err := t.boot(t.prefill); err != nil {
		return err
	}
	err = errors.Join(t.awaitState(ctx, t.prefill.name, engine.Down), t.awaitState(ctx, t.prefill.name, engine.Ready), t.awaitDrop(ctx))
	if err != nil {
		return err
	}
	if _, err := t.handshake(ctx); err != nil {
		return err
	}
	_, _, err = t.client.Lookup(ctx, client.LookupQuery{Name: t.prefill.name, Conditions: client.Conditions{BootID: oldBoot}})
	if engine.CodeOf(err) != engine.CodeSuperseded {
		return errors.Join(errors.New("a lookup of the old boot was not refused as superseded"), err)
	}
	t.line(time.Now(), "decoder", "asks for boot %.8s again, and is refused: %s", oldBoot, engine.CodeOf(err))
	return nil
}

func (t *scenario) expire(ctx context.Context) error {
	defer t.endStep()
	t.printLine("\n3. Kill -9 prefill-0 (pid %d) and leave it dead. This time its lease is %d s.", t.engines[t.prefill.name].pid(),
		t.prefill.ttl)
	t.since = time.Now()
	t.kill(t.prefill.name)
	return errors.Join(t.awaitState(ctx, t.prefill.name, engine.Down), t.awaitDrop(ctx))
}

func (t *scenario) awaitState(ctx context.Context, name string, state engine.State) error {
	h, err := t.changes.await(ctx, fmt.Sprint(name, " to be ", state),
		func(s engine.Summary) bool { return s.Name == name && s.State == state })
	if err != nil {
		return err
	}
	if state == engine.Down {
		t.line(h.at, "router", "%s boot %.8s is down: %s", name, h.value.BootID, h.value.Reason)
	} else {
		t.line(h.at, "router", "%s boot %.8s is %s", name, h.value.BootID, state)
	}
	return nil
}

func (t *scenario) awaitDrop(ctx context.Context) error {
	h, err := t.drops.await(ctx, "the decoder to drop its peer", func(client.Drop) bool { return true })
	if err == nil {
		t.line(h.at, "decoder", "drops boot %.8s and its KV at %v", h.value.Engine.BootID, h.value.Workers[0].KVBaseAddrs[0])
	}
	return err
}

func (t *scenario) handshake(ctx context.Context) (bootID string, err error) {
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

func (t *scenario) line(at time.Time, who, format string, args ...any) {
	t.lines = append(t.lines, event[string]{fmt.Sprintf("%-7s  %s", who, fmt.Sprintf(format, args...)), at})
}

// endStep prints a step's lines in the order in which their events happened.
func (t *scenario) endStep() {
	slices.SortStableFunc(t.lines, func(a, b event[string]) int { return a.at.Compare(b.at) })
	for _, l := range t.lines {
		t.printLine("   %5d ms  %s", l.at.Sub(t.since).Milliseconds(), l.value)
	}
	t.lines = nil
}
