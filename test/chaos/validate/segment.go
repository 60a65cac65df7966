package validate

import (
	"cmp"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/test/chaos/history"
)

// The checks in this file hold while etcd keeps its data.

// checkOrder compares each request with the registrations that were acknowledged before it began.
func (f *findings) checkOrder(segment history.Segment) {
	var acks []history.Op
	for _, w := range segment.Start.Workers {
		acks = append(acks, history.Op{Kind: history.Register, Engine: segment.Engine, Boot: w.Boot, Rank: w.Rank, Epoch: w.Epoch})
	}
	for _, op := range segment.Ops {
		if op.Kind == history.Register && op.Code == "" {
			acks = append(acks, op)
		}
	}
	slices.SortFunc(acks, func(a, b history.Op) int { return cmp.Compare(a.Return, b.Return) })
	byCall := slices.SortedFunc(slices.Values(segment.Ops), func(a, b history.Op) int { return cmp.Compare(a.Call, b.Call) })

	var (
		latest history.Op
		epochs [history.Ranks]int
	)
	for _, op := range byCall {
		for ; len(acks) > 0 && acks[0].Return < op.Call; acks = acks[1:] {
			ack := acks[0]
			if ack.Boot > latest.Boot {
				latest, epochs = ack, [history.Ranks]int{}
			}
			if ack.Boot == latest.Boot {
				epochs[ack.Rank] = max(epochs[ack.Rank], ack.Epoch)
			}
		}
		older := func(w history.Stamp) bool {
			return w.Boot == latest.Boot && w.Rank < history.Ranks && w.Epoch < epochs[w.Rank]
		}
		switch {
		case (op.Kind == history.Register || op.Kind == history.Renew) && op.Code == "" && op.Boot < latest.Boot:
			f.add(OldBootReturned, "%v, after %v", op, latest)
		case !op.Fresh():
		case op.Seen.Boot != 0 && op.Seen.Boot < latest.Boot:
			f.add(OldBootServed, "%v, after %v", op, latest)
		case op.Code == engine.CodeNotFound && latest.Boot > 0, slices.ContainsFunc(op.Seen.Workers, older):
			f.add(RegistrationLost, "%v, after boot %d was acknowledged at epochs %v", op, latest.Boot, epochs)
		}
	}
}

// checkGenerations wants one generation a boot, however often it lost its leases.
func (f *findings) checkGenerations(segment history.Segment) {
	generations := map[int]int64{}
	for _, op := range segment.Ops {
		// A watcher may have heard of an earlier boot before the segment began.
		if op.Seen.Generation == 0 || op.Seen.Boot < segment.Start.Boot {
			continue
		}
		if known, seen := generations[op.Seen.Boot]; seen && known != op.Seen.Generation {
			f.add(GenerationWrong, "%v, but it had generation %d", op, known)
		}
		generations[op.Seen.Boot] = op.Seen.Generation
	}
	var last int64
	for _, number := range slices.Sorted(maps.Keys(generations)) {
		if generations[number] <= last {
			f.add(GenerationWrong, "boot %d of %s has generation %d, and an earlier one %d", number, segment.Engine, generations[number], last)
		}
		last = generations[number]
	}
}

func (f *findings) checkTables(segment history.Segment) {
	newest := map[string]int{}
	for _, op := range segment.Ops {
		if op.Kind != history.Notice || op.Code != "" || op.Seen.State == engine.Down {
			continue
		}
		if had := max(newest[op.Via], segment.Start.Boot); op.Seen.Boot < had {
			f.add(TableWentBack, "%v, after boot %d", op, had)
		}
		newest[op.Via] = max(newest[op.Via], op.Seen.Boot)
	}
}
