package traffic

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"strconv"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/test/chaos/history"
)

// bulkyEngine has workers too large to go with their commit, so they are written ahead.
const bulkyEngine = "restarting-0"

// A boot's number is the last part of its id, so that any reply shows it.
func bootID(slot, number int) string { return fmt.Sprintf("%08d-0000-4000-8000-%012d", slot, number) }

func bootNumber(id string) int {
	number, _ := strconv.Atoi(id[max(len(id)-12, 0):]) // No id is boot 0.
	return number
}

// worker returns data in which every field identifies the boot, rank or epoch.
func worker(name string, s history.Stamp) engine.Worker {
	signature, copies := fmt.Sprintf("%s/%d/%d/%d;", name, s.Boot, s.Rank, s.Epoch), 20
	if name == bulkyEngine && s.Rank == 0 {
		copies = 12000
	}
	return engine.Worker{
		Rank: engine.Rank{TP: s.Rank}, Host: "192.0.2.1", Ports: map[string]int{"rpc": 1024 + s.Boot},
		EngineID:    fmt.Sprintf("%s-%d", name, s.Boot),
		KVBaseAddrs: []engine.Address{engine.Address(s.Boot<<32 | s.Epoch)},
		Payload:     bytes.Repeat([]byte(signature), copies),
		MemoryEpoch: int64(s.Epoch),
	}
}

func stampOf(name string, w engine.Worker) history.Stamp {
	s := history.Stamp{Rank: w.Rank.TP, Epoch: int(w.MemoryEpoch)}
	if len(w.KVBaseAddrs) > 0 {
		s.Boot = int(w.KVBaseAddrs[0] >> 32)
	}
	s.Torn = !reflect.DeepEqual(w, worker(name, s))
	return s
}

func observe(s *engine.Summary) history.Observation {
	return history.Observation{
		Boot: bootNumber(s.BootID), Generation: s.Generation, Version: s.Version,
		State: s.State, Reason: s.Reason, Drained: s.Drain != nil,
	}
}

func observeLookup(l *engine.Lookup) history.Observation {
	seen := observe(&l.Engine)
	seen.Workers = []history.Stamp{}
	for _, w := range l.Workers {
		seen.Workers = append(seen.Workers, stampOf(l.Engine.Name, w))
	}
	return seen
}

// observeRefusal returns an error's code, and what it shows of the engine.
func observeRefusal(err error) (engine.Code, history.Observation) {
	refusal, ok := errors.AsType[*engine.Error](err)
	switch {
	case !ok:
		return engine.CodeUnavailable, history.Observation{}
	case refusal.Code == engine.CodeDown:
		return refusal.Code, history.Observation{State: engine.Down, Reason: refusal.Reason}
	default:
		return cmp.Or(refusal.Code, "unnamed"), history.Observation{Boot: bootNumber(refusal.CurrentBootID)}
	}
}
