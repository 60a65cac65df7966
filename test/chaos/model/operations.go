package model

import (
	"github.com/anishathalye/porcupine"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/test/chaos/history"
)

// operations picks the writes and the fresh reads. A write without an answer
// may take effect at any later time, so it never returns.
func operations(ops []history.Op) []porcupine.Operation {
	type data struct{ boot, rank, epoch int }
	var out []porcupine.Operation
	// A client repeats a registration all through an outage. Taking it twice is
	// the same as taking it once, so the earliest try stands for them all.
	pending := map[data]int{}
	for _, op := range ops {
		if !op.Request() || op.Kind == history.Renew || op.Kind == history.Read && !op.Fresh() {
			continue
		}
		next := porcupine.Operation{Input: op, Call: int64(op.Call), Return: int64(op.Return)}
		if op.Indeterminate() && op.Kind != history.Release && op.Kind != history.Evict {
			next.Return = int64(history.Forever)
		}
		if op.Kind == history.Register {
			key := data{op.Boot, op.Rank, op.Epoch}
			switch {
			case op.Code == engine.CodeSuperseded:
				// It may have been stored just before the takeover that it reports.
				stored := op
				stored.Code = engine.CodeUnavailable
				out = append(out, porcupine.Operation{Input: stored, Call: next.Call, Return: next.Return})
			case op.Indeterminate():
				if i, tried := pending[key]; tried {
					out[i].Call = min(out[i].Call, next.Call)
					continue
				}
				pending[key] = len(out)
			}
		}
		out = append(out, next)
	}
	return out
}
