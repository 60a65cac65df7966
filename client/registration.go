package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"sync"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
)

// ErrClosed is the error of a Registration, Table or PeerCache that was closed.
var ErrClosed = errors.New("closed")

// Registration is one lease of one boot. It renews the lease, and publishes again
// whenever the registry has lost it, until it is closed or the boot is over. Each
// process of a boot has its own. It is safe for concurrent use.
type Registration struct {
	client        *Client
	log           *slog.Logger
	name          string
	bootID, lease string
	born          time.Time

	ctx     context.Context
	end     context.CancelCauseFunc
	running sync.WaitGroup
	wake    chan struct{}

	mu sync.Mutex
	// wanted is what should be published. What it points to is never modified.
	wanted engine.Registration
	// accepted is the last registration that the registry took.
	accepted *engine.Registration
	// dirty is set while wanted has to be sent.
	dirty bool
	// publishes counts acknowledgements, so that a renewal can tell that one came while it was in flight.
	publishes int
	// refused are the last workers that the registry would not take.
	refused []engine.Worker
	refusal error
	ttl     time.Duration
	status  RegistrationStatus
	changed chan struct{}
}

// RegistrationStatus is the state of a Registration's lease.
type RegistrationStatus struct {
	// Engine is the registry's answer to the last publication, or zero before the first.
	Engine engine.Summary
	// Held says that the last renewal or publication succeeded.
	Held bool
	// Err is why it did not.
	Err error
	// DrainingSince is when the engine was drained or cordoned, as of the last renewal. It is zero if it is neither.
	DrainingSince time.Time
}

// Register publishes r under name and keeps it published. It makes up the boot
// id and the lease when they are empty; processes of one boot must share the
// first. It retries until ctx ends while the registry is away or busy, another lease
// holds a rank, or a younger boot holds the name. ctx does not bound the Registration's life.
func (c *Client) Register(ctx context.Context, name string, r engine.Registration) (*Registration, error) {
	reg, err := c.RegisterInBackground(name, r)
	if err != nil {
		return nil, err
	}
	if err := reg.Wait(ctx); err != nil {
		reg.Abandon()
		return nil, err
	}
	return reg, nil
}

// RegisterInBackground is Register without the wait, so that an engine can start
// while the registry is away. It fails only if name or r is invalid.
func (c *Client) RegisterInBackground(name string, r engine.Registration) (*Registration, error) {
	if err := engine.CheckName("the engine's name", name); err != nil {
		return nil, err
	}
	r.BootID = cmp.Or(r.BootID, uuid.NewString())
	r.Lease = cmp.Or(r.Lease, uuid.NewString())
	r.Seq = cmp.Or(r.Seq, 1)
	r, err := checkedCopy(r)
	if err != nil {
		return nil, err
	}
	reg := &Registration{
		client: c, log: c.log.With("engine", name, "boot_id", r.BootID),
		name: name, bootID: r.BootID, lease: r.Lease, born: time.Now().Add(-time.Duration(r.AgeMS) * time.Millisecond),
		wake: make(chan struct{}, 1), changed: make(chan struct{}),
		wanted: r, ttl: time.Duration(r.TTLSeconds) * time.Second,
	}
	reg.ctx, reg.end = context.WithCancelCause(context.Background())
	reg.markDirty()
	// Two goroutines, so that a large publication never holds up a renewal.
	reg.running.Go(reg.keepPublished)
	reg.running.Go(reg.keepRenewed)
	return reg, nil
}

// checkedCopy shares no memory with r. Limits on size are left to the server,
// whose flags set them.
func checkedCopy(r engine.Registration) (own engine.Registration, err error) {
	encoded, err := json.Marshal(r)
	if err == nil {
		err = json.Unmarshal(encoded, &own)
	}
	if err != nil {
		return own, engine.Errorf(engine.CodeInvalid, "the registration cannot be written as JSON: %v", err)
	}
	err = own.Normalize(engine.Limits{Workers: 1 << 20, Addresses: math.MaxInt, PayloadBytes: math.MaxInt})
	return own, err
}

// BootID returns the boot's id.
func (r *Registration) BootID() string { return r.bootID }

// Done is closed when the Registration has stopped for good. Losing the lease or
// the registry does not close it.
func (r *Registration) Done() <-chan struct{} { return r.ctx.Done() }

// Err is nil until Done is closed. Then it is ErrClosed, or the registry's final
// refusal: engine.CodeSuperseded, CodeDown (evicted, or ended by another of the
// boot's processes) or, if the registry has never taken the boot's spec from this
// Registration, CodeSpecConflict, CodeInvalid or CodeTooLarge.
func (r *Registration) Err() error { return context.Cause(r.ctx) }

// Status returns the state of the lease, as far as this process knows.
func (r *Registration) Status() RegistrationStatus {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.Err(); err != nil {
		return RegistrationStatus{Engine: r.status.Engine, Err: err}
	}
	return r.status
}

// Wait returns nil once the registry has acknowledged the current data. It gives
// up early when the token or the data is refused, though the Registration keeps trying.
func (r *Registration) Wait(ctx context.Context) error {
	r.mu.Lock()
	seq := r.wanted.Seq
	r.mu.Unlock()
	return r.await(ctx, seq, nil)
}

// SetWorkers replaces the lease's workers, and waits as Wait does. If ctx ends
// first, the change is still published as soon as it can be. If the change is
// refused as invalid or too large, the earlier data stays.
func (r *Registration) SetWorkers(ctx context.Context, workers []engine.Worker) error {
	r.mu.Lock()
	next := r.wanted
	r.mu.Unlock()
	next.Workers = workers
	next, err := checkedCopy(next)
	if err != nil {
		return err
	}
	return r.await(ctx, r.update(func(w *engine.Registration) { w.Workers = next.Workers }), next.Workers)
}

// SetReady says whether the engine can take requests. It waits as SetWorkers does.
func (r *Registration) SetReady(ctx context.Context, ready bool) error {
	return r.await(ctx, r.update(func(w *engine.Registration) { w.Ready = &ready }), nil)
}

// Update replaces all that the lease declares, in one step, and waits as SetWorkers does. The
// ids, the generation, seq and the TTL stay. The spec may change only while it is provisional.
func (r *Registration) Update(ctx context.Context, next engine.Registration) error {
	next.BootID, next.Lease = r.bootID, r.lease
	next, err := checkedCopy(next)
	if err != nil {
		return err
	}
	seq := r.update(func(w *engine.Registration) {
		next.Generation, next.Seq, next.TTLSeconds = w.Generation, w.Seq, w.TTLSeconds
		next.Drain, next.Cordon = w.Drain, w.Cordon
		*w = next
	})
	return r.await(ctx, seq, next.Workers)
}

func (r *Registration) update(change func(*engine.Registration)) (seq int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(&r.wanted)
	r.wanted.Seq++
	r.markDirty()
	return r.wanted.Seq
}

// await waits until seq is acknowledged, or the given workers are refused.
func (r *Registration) await(ctx context.Context, seq int64, workers []engine.Worker) error {
	for first := true; ; first = false {
		r.mu.Lock()
		refused, refusal := len(workers) > 0 && sameSlice(workers, r.refused), r.refusal
		done := r.accepted != nil && r.accepted.Seq >= seq && r.status.Held
		problem, changed := r.status.Err, r.changed
		r.mu.Unlock()
		switch code := engine.CodeOf(problem); {
		case r.Err() != nil:
			return r.Err()
		case refused:
			return refusal
		case done:
			return nil
		case !first && (code == engine.CodeUnauthenticated || code == engine.CodeForbidden || refusesContent(code)):
			return problem
		case ctx.Err() != nil && problem != nil:
			return fmt.Errorf("%w, after: %w", ctx.Err(), problem)
		case ctx.Err() != nil:
			return ctx.Err()
		}
		select {
		case <-changed:
		case <-ctx.Done():
		case <-r.Done():
		}
	}
}

// Close releases the lease. The boot ends as stopped if it was the last one.
// If the registry cannot be told, Close says so, and the lease lapses.
func (r *Registration) Close(ctx context.Context) error { return r.release(ctx, engine.ReasonStopped) }

// CloseCrashed is Close, but ends the whole boot at once, as crashed.
func (r *Registration) CloseCrashed(ctx context.Context) error {
	return r.release(ctx, engine.ReasonCrashed)
}

// CloseBoot is Close for a process that saw the engine exit. It ends the whole
// boot at once, and the history records how.
func (r *Registration) CloseBoot(ctx context.Context, exit engine.Exit) error {
	if !r.stop() {
		return nil
	}
	return r.client.EndBoot(ctx, r.lease, exit)
}

// Abandon stops renewing and tells the registry nothing. The lease lapses, and
// the same boot may return.
func (r *Registration) Abandon() {
	r.end(ErrClosed)
	r.running.Wait()
}

func (r *Registration) release(ctx context.Context, reason string) error {
	if !r.stop() {
		return nil
	}
	return r.client.Release(ctx, r.lease, reason)
}

// stop is Abandon, and reports whether there is still a lease to release.
func (r *Registration) stop() (held bool) {
	held = r.Err() == nil
	r.Abandon()
	return held
}
