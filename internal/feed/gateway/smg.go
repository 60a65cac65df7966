package gateway

import (
	"context"
	"errors"
	"slices"

	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/feed/workerapi"
)

const labelOld, labelNew = "kvregistry-old", "kvregistry-new"

var (
	errNotAdded   = errors.New("the router has not taken the new pool: can it reach the engines?")
	errNotRemoved = errors.New("the router has not dropped the old pool")
)

// handOverByLabels lets both pools serve for a moment, kept apart by labels, as SMG does not retry
// a request for which it has no pair. The steps that follow take the new pool's label off again.
func (r *router) handOverByLabels(ctx context.Context, h feed.HandOver) error {
	for _, w := range h.From {
		w.Pool = labelOld
		if !r.Leaving(w) {
			r.Relabel(ctx, w)
		}
	}
	if !r.Await(ctx, handOverTimeout, h.From, func(entries []workerapi.Entry) bool {
		return workerapi.Gone(entries) || !slices.ContainsFunc(entries, func(e workerapi.Entry) bool { return e.Pairing != labelOld })
	}) {
		return errors.New("the router has not labelled the old pool")
	}
	for _, w := range h.To {
		w.Pool = labelNew
		r.add(ctx, w, r.NewEntry(w))
	}
	pair, _ := workerapi.FirstPair(h.To)
	if !r.Await(ctx, handOverTimeout, pair, workerapi.Routed) {
		return errNotAdded
	}
	r.Remove(ctx, h.From...)
	return nil
}
