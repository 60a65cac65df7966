package validate

import (
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/test/chaos/history"
)

// The checks in this file hold through a wipe or a restore too.

type boot struct {
	engine string
	number int
}

// refusals are the codes that correct requests can meet, apart from those that leave the outcome unknown.
var refusals = map[history.Kind][]engine.Code{
	history.Register: {engine.CodeSuperseded, engine.CodeDown, engine.CodeRankConflict},
	history.Renew:    {engine.CodeLeaseNotFound},
	history.Evict:    {engine.CodeNotFound, engine.CodeSuperseded},
	history.Drain:    {engine.CodeNotFound, engine.CodeSuperseded},
	history.Undrain:  {engine.CodeNotFound, engine.CodeSuperseded},
	history.Read:     {engine.CodeNotFound, engine.CodeSuperseded, engine.CodeDown, engine.CodeIncomplete},
}

func (f *findings) checkReplies(ops []history.Op) {
	type version struct {
		boot
		digest string
	}
	data := map[version][]history.Stamp{}
	for _, op := range ops {
		if op.Request() && op.Code != "" && !op.Indeterminate() && !slices.Contains(refusals[op.Kind], op.Code) {
			f.add(UnexpectedRefusal, "%v", op)
		}
		if op.Stale && (op.Code == engine.CodeNotFound || op.Settled) {
			f.add(OutageAsAnswer, "%v", op)
		}
		if op.Seen.Workers == nil {
			continue
		}
		key := version{boot{op.Engine, op.Seen.Boot}, op.Seen.Version}
		if data[key] == nil {
			data[key] = op.Seen.Workers
		}
		whole := len(op.Seen.Workers) == history.Ranks && slices.Equal(data[key], op.Seen.Workers)
		for rank, w := range op.Seen.Workers {
			whole = whole && !w.Torn && w.Rank == rank && w.Boot == op.Seen.Boot
		}
		if !whole || op.Boot != 0 && op.Boot != op.Seen.Boot {
			f.add(Mixture, "%v", op)
		}
	}
}

func (f *findings) checkClients(ops []history.Op) {
	retired := map[boot]bool{}
	for _, op := range ops {
		b := boot{op.Engine, op.Boot}
		switch {
		case op.Kind == history.Retire:
			retired[b] = true
		case op.Kind == history.Exit && !retired[b]:
			f.add(WorkerExited, "%v", op)
		case op.Kind == history.Notice && op.Entries == 0:
			f.add(TableEmptied, "%v", op)
		}
	}
}
