package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/plan"
)

// TableOptions configure a Table. The callbacks run one at a time, after the table
// has changed. They may read it, but not close it, and they hold up its watch.
type TableOptions struct {
	Filter Filter
	// Engines, unless nil, are the only engines to follow, in place of the Filter.
	Engines []string
	// Lean leaves each engine's Missing, Replicas and Hosts empty. Transfer needs the Replicas.
	Lean bool
	// OnChange gets each new or changed engine. A boot that ends comes once, with
	// engine.Down and its reason, before its successor.
	OnChange func(engine.Summary)
	// OnStatus is called when Synced, Connected or Settled changes, after the
	// OnChange calls of the same event.
	OnStatus func(TableStatus)
}

// TableStatus says how far a Table can be trusted.
type TableStatus struct {
	// Synced is set by the first snapshot. Until then an empty table means nothing.
	Synced bool
	// Connected is false while the table has no watch, and Err says why.
	Connected bool
	// Settled means that the table equals the registry's list. Otherwise it may
	// still hold engines that are gone.
	Settled bool
	Err     error
}

// Table is a router's view of the engines that are not down, kept up to date by
// a watch. It keeps its entries while the registry is away or unsettled. It is
// safe for concurrent use. The maps and slices of its summaries are shared, and
// must not be modified.
type Table struct {
	client  *Client
	options TableOptions

	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	// answered is closed by the first snapshot, or by a refusal before it.
	answered     chan struct{}
	markAnswered func()

	mu           sync.RWMutex
	fleet        *fleet.Fleet
	status       TableStatus
	subscription subscription
	// news is closed and replaced when the fleet, the status or the subscription changes.
	news chan struct{}
}

// NewTable starts to watch, and returns at once. Close the table when done.
func (c *Client) NewTable(o TableOptions) *Table {
	t := &Table{client: c, options: o, fleet: fleet.New(), answered: make(chan struct{}), news: make(chan struct{})}
	t.subscription = subscription{names: map[string]int{}, neighbours: map[Neighbours]int{}, conn: &connection{names: map[string]bool{}}}
	for _, name := range o.Engines {
		t.subscription.names[name]++
	}
	t.ctx, t.stop = context.WithCancel(context.Background())
	t.markAnswered = sync.OnceFunc(func() { close(t.answered) })
	t.running.Go(t.follow)
	return t
}

// Close stops the watch and waits for the callbacks. The table stays readable.
func (t *Table) Close() {
	t.mu.Lock() // Nothing joins t.running from here on.
	t.stop()
	t.mu.Unlock()
	t.running.Wait()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.status = TableStatus{Synced: t.status.Synced, Err: ErrClosed}
}

// Wait returns nil once the first snapshot is in and its callbacks have run. It
// gives up early if the filter or the token is refused, though the table keeps trying.
func (t *Table) Wait(ctx context.Context) error {
	select {
	case <-t.answered:
	case <-t.ctx.Done():
	case <-ctx.Done():
	}
	switch s := t.Status(); {
	case s.Synced:
		return nil
	case ctx.Err() != nil && s.Err != nil:
		return fmt.Errorf("%w, after: %w", ctx.Err(), s.Err)
	case ctx.Err() != nil:
		return ctx.Err()
	case s.Err != nil:
		return s.Err
	default:
		return ErrClosed
	}
}

// Status returns the state of the watch.
func (t *Table) Status() TableStatus {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.status
}

// Get returns the named engine, unless it is down or unknown.
func (t *Table) Get(name string) (engine.Summary, bool) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if s := t.fleet.Live[name]; s != nil {
		return *s, true
	}
	return engine.Summary{}, false
}

// Last returns the latest boot that the table has heard of under a name, also if it is down.
func (t *Table) Last(name string) (engine.Summary, bool) {
	if s := t.known(name); s != nil {
		return *s, true
	}
	return engine.Summary{}, false
}

// Engines returns the engines that are not down, by name. Only those in state
// engine.Ready may be routed to. The status is that of the same moment.
func (t *Table) Engines() ([]engine.Summary, TableStatus) {
	return t.selected(func(*engine.Summary) bool { return true })
}

// PairsWith returns the other ready engines that can pair with the named one, in
// either direction, by name. The errors are those of Transfer for an absent engine.
func (t *Table) PairsWith(name string) ([]engine.Summary, error) {
	of, err := t.find(name)
	if err != nil {
		return nil, err
	}
	partners, _ := t.selected(func(s *engine.Summary) bool {
		return s.Name != name && s.State == engine.Ready && plan.CanPair(&of.Spec, &s.Spec)
	})
	return partners, nil
}

// Transfer computes the two legs of one request, without the network. Its errors
// are engine.CodeNotFound, CodeDown, CodeNotRoutable, CodeIncompatible and
// CodeInvalid, and CodeUnavailable for an unknown or expired engine while the table may be behind.
func (t *Table) Transfer(producer, consumer string, o plan.TransferOptions) (plan.Transfer, error) {
	p, err := t.find(producer)
	if err != nil {
		return plan.Transfer{}, err
	}
	c, err := t.find(consumer)
	if err != nil {
		return plan.Transfer{}, err
	}
	return plan.NewTransfer(p, c, o)
}

func (t *Table) find(name string) (*engine.Summary, error) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	switch s := t.fleet.Known(name); {
	case !t.status.Synced:
		return nil, engine.Errorf(engine.CodeUnavailable, "the table has not heard from the registry yet")
	case !t.status.Settled && (s == nil || s.State == engine.Down && !s.EndedForGood()):
		return nil, engine.Errorf(engine.CodeUnavailable, "the table has no live engine %q, and may be behind", name)
	case s == nil:
		return nil, engine.Errorf(engine.CodeNotFound, "the table has no engine %q", name)
	case s.State == engine.Down:
		return nil, &engine.Error{Code: engine.CodeDown, Reason: s.Reason, Detail: fmt.Sprintf("engine %q is down: %s", name, s.Reason)}
	default:
		return s, nil
	}
}

func (t *Table) known(name string) *engine.Summary {
	t.mu.RLock()
	defer t.mu.RUnlock()
	return t.fleet.Known(name)
}

func (t *Table) selected(keep func(*engine.Summary) bool) ([]engine.Summary, TableStatus) {
	var found []*engine.Summary
	t.mu.RLock()
	status := t.status
	for _, s := range t.fleet.Live {
		if keep(s) {
			found = append(found, s)
		}
	}
	t.mu.RUnlock()
	slices.SortFunc(found, func(a, b *engine.Summary) int { return cmp.Compare(a.Name, b.Name) })
	list := make([]engine.Summary, len(found))
	for i, s := range found {
		list[i] = *s
	}
	return list, status
}

// await returns once the condition, which runs under the lock, is true.
func (t *Table) await(ctx context.Context, timeout time.Duration, condition func() bool) error {
	late := time.After(timeout)
	for {
		t.mu.RLock()
		met, news := condition(), t.news
		t.mu.RUnlock()
		if met {
			return nil
		}
		select {
		case <-news:
		case <-ctx.Done():
			return ctx.Err()
		case <-t.ctx.Done():
			return ErrClosed
		case <-late:
			if err := t.Status().Err; err != nil {
				return fmt.Errorf("the watch is broken: %w", err)
			}
			return engine.Errorf(engine.CodeUnavailable, "the watch or a replica is still behind after %v; try again", timeout)
		}
	}
}

// announce wakes the callers of await. It needs the lock.
func (t *Table) announce() {
	close(t.news)
	t.news = make(chan struct{})
}

var errReopen = errors.New("the watch has other engines to follow")

func (t *Table) follow() {
	server := *t.client.preferred.Load()
	for failures := 0; ; failures++ {
		started := time.Now()
		next, err := t.followOnce(server)
		if t.ctx.Err() != nil {
			return
		}
		server = next
		if errors.Is(err, errReopen) {
			continue
		}
		if time.Since(started) > 2*time.Second {
			failures = 0
		}
		if err != nil {
			t.disconnected(err)
		}
		if !retry.Sleep(t.ctx, backoff(failures, 2*time.Second)) {
			return
		}
	}
}

// followOnce follows one connection, and returns the server to try next. The
// error is nil if it ended the watch to move to a settled server.
func (t *Table) followOnce(first string) (next string, err error) {
	var search sync.WaitGroup
	defer search.Wait()
	ctx, cancel := context.WithCancelCause(t.ctx)
	defer cancel(nil)
	settled := make(chan string, 1)
	var searching bool
	for event, broken := range t.client.watch(ctx, t.subscribe(func() { cancel(errReopen) }), first) {
		next, err = event.server, broken
		if err != nil {
			break
		}
		t.apply(event)
		if !searching && len(t.client.servers()) > 1 {
			searching = true
			search.Go(func() {
				if server, ok := t.findSettledServer(ctx, event.server); ok {
					settled <- server
					cancel(nil)
				}
			})
		}
	}
	if len(settled) > 0 {
		return <-settled, nil
	}
	if errors.Is(context.Cause(ctx), errReopen) {
		return next, errReopen
	}
	return t.client.serverAfter(next), err
}

// findSettledServer looks for a settled server whenever the current one is not: a replica
// that has lost etcd keeps its stream alive with bookmarks, but reports no changes.
func (t *Table) findSettledServer(ctx context.Context, current string) (server string, found bool) {
	for retry.Sleep(ctx, jitter(readHedgeDelay)) {
		if t.Status().Settled {
			continue
		}
		if server, found := t.client.probeOtherServers(ctx, current); found {
			return server, true
		}
	}
	return "", false
}

func (t *Table) apply(e servedEvent) {
	t.mu.Lock()
	changes := t.fleet.Apply(fleet.Event(e.Event))
	was := t.status
	t.status = TableStatus{Synced: was.Synced || e.Type == engine.EventSnapshot, Connected: true, Settled: t.fleet.Settled}
	now := t.status
	t.applied(e)
	t.announce()
	t.mu.Unlock()

	if was.Err != nil {
		t.client.log.Info("the watch is connected")
	}
	if t.options.OnChange != nil {
		for _, s := range changes {
			t.options.OnChange(s)
		}
	}
	if t.options.OnStatus != nil && now != was {
		t.options.OnStatus(now)
	}
	if now.Synced {
		t.markAnswered()
	}
}

func (t *Table) disconnected(err error) {
	t.mu.Lock()
	was := t.status
	t.status = TableStatus{Synced: was.Synced, Err: err}
	now := t.status
	t.subscription.conn.server = ""
	t.announce()
	t.mu.Unlock()

	if engine.CodeOf(err) != engine.CodeOf(was.Err) {
		t.client.log.Warn("the watch is broken; keeping the table and retrying", "error", err)
	}
	if t.options.OnStatus != nil && was.Connected {
		t.options.OnStatus(now)
	}
	if !shouldFailOver(err) {
		t.markAnswered()
	}
}
