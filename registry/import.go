package registry

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

const importAtOnce = 8

// importStep adds one engine or cordon. Its note, if any, is for the caller.
type importStep struct {
	namespace string
	at        store.Ref
	decide    func(*view.EtcdState, *view.Entry) (change *store.Change, note string, err error)
	// bytes is about what the change writes.
	bytes int64
}

// Import adds to the registry what an export has and it lacks. x must have been through its
// Normalize. No live boot is ended or replaced, and none that has ended comes back. Nothing is
// written unless every entry passes, or with dryRun. After a failure midway it is safe to repeat.
func (r *Registry) Import(ctx context.Context, x *engine.Export, dryRun bool) (result engine.Imported, err error) {
	if err := r.barrier.Sync(ctx); err != nil {
		return result, store.Refusal(err)
	}
	var due []importStep
	for _, step := range r.importSteps(x) {
		var (
			change *store.Change
			note   string
		)
		r.view.Read(func(s *view.EtcdState) { change, note, err = step.decide(s, s.Entry(step.at)) })
		if err != nil {
			return engine.Imported{}, err
		}
		if note != "" {
			result.Notes = append(result.Notes, note)
		}
		if change == nil {
			result.Unchanged++
			continue
		}
		step.bytes = int64(len(store.Marshal(change.Record)) + len(store.Marshal(change.Cordon)))
		due = append(due, step)
	}
	result.Changed = len(due)
	if dryRun {
		return result, nil
	}
	writing, ctx := errgroup.WithContext(ctx)
	writing.SetLimit(importAtOnce)
	for _, step := range due {
		writing.Go(func() error { return r.writeImported(ctx, step) })
	}
	return result, store.Refusal(writing.Wait())
}

func (r *Registry) importSteps(x *engine.Export) (steps []importStep) {
	for _, c := range x.Cordons {
		decide := func(s *view.EtcdState, _ *view.Entry) (*store.Change, string, error) {
			if s.Cordons[c.Namespace][c.Cordon.Host] != nil {
				return nil, "", nil
			}
			if err := r.checkRoomForCordon(s, c.Namespace); err != nil {
				return nil, "", err
			}
			return &store.Change{CordonAt: store.Ref{Namespace: c.Namespace, Name: c.Cordon.Host}, Cordon: &c.Cordon}, "", nil
		}
		steps = append(steps, importStep{namespace: c.Namespace, at: store.AllCordons, decide: decide})
	}
	for i := range x.Engines {
		exported := &x.Engines[i]
		at := store.Ref{Namespace: exported.Namespace, Name: exported.Name}
		decide := func(s *view.EtcdState, e *view.Entry) (*store.Change, string, error) {
			if generation := exported.Boots[0].Generation; time.UnixMilli(generation).Sub(store.Now()) >= century {
				return nil, "", engine.Errorf(engine.CodeInvalid,
					"the generation of %s is %d, which no registry gave: later boots could not follow it", at, generation)
			}
			rec, note := mergedRecord(e.Boot, exported, store.Now().Add(-r.opts.Retention))
			if rec == nil {
				return nil, note, nil
			}
			more := view.RecordBytes(int64(len(store.Marshal(rec))))
			if e.Boot != nil {
				more -= view.RecordBytes(e.Boot.Record.Size)
			}
			if err := checkViewBytes(s, e, more, &r.opts); err != nil {
				return nil, "", err
			}
			return &store.Change{Record: rec}, note, nil
		}
		steps = append(steps, importStep{namespace: at.Namespace, at: at, decide: decide})
	}
	return steps
}

func (r *Registry) writeImported(ctx context.Context, step importStep) error {
	written, err := r.space.Take(step.namespace, step.bytes, false)
	if err != nil {
		return err
	}
	defer written()
	_, err = r.committer.commit(ctx, step.at, func(s *view.EtcdState, e *view.Entry) (*store.Change, error) {
		change, _, err := step.decide(s, e)
		return change, err
	})
	return err
}
