// Package view is a replica's copy of the watched keys, and the engines that
// they add up to. It makes no calls to etcd, and no other package takes its lock.
package view

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/lease"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// Options configure a View.
type Options struct {
	Keys store.Keys
	// Self is the lease of this replica's presence key.
	Self   lease.ID
	Keeper Keeper
	// Settle is how long workers get to return after a start or a fault.
	Settle time.Duration
	// OnChange gets each change, in order and without the lock. It may read the view.
	OnChange func(*Change)
	Log      zerolog.Logger
}

// Keeper is what the view needs to know of this replica's renewals at etcd.
type Keeper interface {
	// Owed reports whether a lease was renewed on time, and so should live.
	Owed(lease.ID) bool
	Behind() bool
}

// View is safe for concurrent use.
type View struct {
	opts   Options
	loaded chan struct{}

	// updating admits one update at a time, from before it takes mu until OnChange
	// has returned. Its holder may read all fields without mu. Readers never take it.
	updating sync.Mutex
	pending  pendingChange

	mu     sync.RWMutex
	state  *EtcdState
	health Health
	// seq counts the updates.
	seq uint64
	// advanced is closed, and replaced, when the state moves or is replaced.
	advanced            chan struct{}
	takeovers, expiries int64
}

// New returns a view that is empty until its first Install.
func New(opts Options) *View {
	now := time.Now()
	v := &View{
		opts: opts, loaded: make(chan struct{}), advanced: make(chan struct{}),
		state:  NewEtcdState(context.Background(), opts.Keys),
		health: Health{LastContact: now, Lost: make(chan struct{}), UnsettledReason: reasonStarted},
	}
	v.state.Health = &v.health
	v.state.Abandon(errors.New("etcd has not been read yet"))
	return v
}

// Loaded is closed by the first Install.
func (v *View) Loaded() <-chan struct{} { return v.loaded }

// Read calls see under the read lock. It must be quick, and may keep only Boots
// and records, which never change.
func (v *View) Read(see func(*EtcdState)) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	see(v.state)
}

// Status returns how far the view has followed etcd, and the replica's health.
func (v *View) Status() (Position, Health) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.state.Position, v.health
}

// Counts returns how many takeovers and expired leases the view has seen.
func (v *View) Counts() (takeovers, expiries int64) {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.takeovers, v.expiries
}

// Snapshot is one namespace, with every Change up to Seq and no later one.
type Snapshot struct {
	Seq     uint64
	Boots   []*Boot
	Settled bool
}

// Snapshot returns the named engines of a namespace, or with nil all of them, by name.
func (v *View) Snapshot(namespace string, names []string) Snapshot {
	v.mu.RLock()
	defer v.mu.RUnlock()
	s := Snapshot{Seq: v.seq, Settled: v.health.Settled()}
	if names == nil {
		s.Boots = v.state.AllBoots(namespace)
	}
	for _, name := range names {
		if b := v.state.Boot(store.Ref{Namespace: namespace, Name: name}); b != nil {
			s.Boots = append(s.Boots, b)
		}
	}
	return s
}

// Await calls ready under the read lock, after each advance, until it holds.
func (v *View) Await(ctx context.Context, ready func(*EtcdState) bool) error {
	for {
		v.mu.RLock()
		done, advanced := ready(v.state), v.advanced
		v.mu.RUnlock()
		if done {
			return nil
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return fmt.Errorf("waiting for etcd's events: %w", ctx.Err())
		}
	}
}

// Reach waits until the view has a revision. It returns false if etcd has been
// listed again since from, as the revision may then belong to another history.
func (v *View) Reach(ctx context.Context, from Position, revision int64) (reached bool, err error) {
	err = v.Await(ctx, func(s *EtcdState) bool {
		relisted := s.Following != from.Following
		reached = !relisted && s.Revision >= revision && s.Following.Err() == nil
		return reached || relisted
	})
	return reached, err
}

// update runs prepare, if any, without the lock, and then apply under it. The
// slow part comes after: encoding the summaries, OnChange and the log.
func (v *View) update(prepare func(), apply func(now time.Time)) {
	v.updating.Lock()
	if prepare != nil {
		prepare()
	}
	v.mu.Lock()
	now := time.Now()
	apply(now)
	v.seq++
	v.mu.Unlock()

	change, logs := v.pending.finish(v.seq, now)
	v.pending = pendingChange{}
	if change != nil {
		v.opts.OnChange(change)
	}
	v.updating.Unlock()
	for _, write := range logs {
		write(&v.opts.Log)
	}
}

func (v *View) advance() {
	close(v.advanced)
	v.advanced = make(chan struct{})
}
