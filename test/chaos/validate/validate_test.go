package validate

import (
	"slices"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/test/chaos/history"
)

type op = history.Op

// at gives an Op its engine and its interval, in seconds.
func at(call, ret int, o op) op {
	o.Engine, o.Call, o.Return = "p", time.Duration(call)*time.Second, time.Duration(ret)*time.Second
	return o
}

func register(boot, rank, epoch int, code engine.Code) op {
	return op{Kind: history.Register, Boot: boot, Rank: rank, Epoch: epoch, Code: code}
}

// seen is a boot whose rank 0 is at the given epoch.
func seen(boot, epoch int) history.Observation {
	return history.Observation{
		Boot: boot, Generation: int64(100 * boot), Version: string(rune('a' + epoch)), State: engine.Ready,
		Workers: []history.Stamp{{Boot: boot, Epoch: epoch}, {Boot: boot, Rank: 1, Epoch: 1}},
	}
}

func read(boot, epoch int, edits ...func(*op)) op {
	o := op{Kind: history.Read, Seen: seen(boot, epoch)}
	for _, edit := range edits {
		edit(&o)
	}
	return o
}

func notice(boot, entries int) op {
	return op{Kind: history.Notice, Seen: history.Observation{Boot: boot, State: engine.Ready}, Entries: entries}
}

// takeover is a correct history, in which boot 2 has replaced boot 1 by second 10.
func takeover() []op {
	return []op{
		at(0, 1, register(1, 0, 1, "")), at(0, 1, register(1, 1, 1, "")), at(2, 3, read(1, 1)),
		at(4, 4, op{Kind: history.Retire, Boot: 1}),
		at(5, 8, register(2, 0, 1, "")), at(5, 8, register(2, 1, 1, "")), at(6, 7, read(1, 1)),
		at(9, 9, op{Kind: history.Exit, Boot: 1, Code: engine.CodeSuperseded}), at(9, 9, notice(2, 1)),
	}
}

func breaches(h history.History) []Breach {
	var found []Breach
	for _, v := range Check(h) {
		found = append(found, v.Breach)
	}
	return slices.Compact(slices.Sorted(slices.Values(found)))
}

func TestPlantedFaultsAreFoundAndLegalHistoriesPass(t *testing.T) {
	down := func(reason string) op {
		return op{Kind: history.Read, Code: engine.CodeDown, Seen: history.Observation{State: engine.Down, Reason: reason}}
	}
	for name, c := range map[string]struct {
		then []op
		want []Breach
	}{
		"a plain takeover":              {then: []op{at(10, 11, read(2, 1))}},
		"the old boot, marked stale":    {then: []op{at(10, 11, read(1, 1, func(o *op) { o.Stale = true }))}},
		"the old boot, from the cache":  {then: []op{at(10, 11, read(1, 1, func(o *op) { o.Cached = true }))}},
		"a lapse and a return":          {then: []op{at(10, 11, down(engine.ReasonExpired)), at(12, 13, read(2, 1))}},
		"an unanswered write, too late": {then: []op{at(10, 11, register(2, 0, 2, engine.CodeUnavailable)), at(12, 13, read(2, 1)), at(14, 15, read(2, 2))}},
		"a release that ends the boot":  {then: []op{at(10, 11, op{Kind: history.Release, Boot: 2}), at(12, 13, down(engine.ReasonStopped))}},

		"the old boot as fresh":    {[]op{at(10, 11, read(1, 1))}, []Breach{OldBootServed, NotLinearizable}},
		"the old boot registers":   {[]op{at(10, 11, register(1, 0, 1, ""))}, []Breach{OldBootReturned, NotLinearizable}},
		"the old boot renews":      {[]op{at(10, 11, op{Kind: history.Renew, Boot: 1})}, []Breach{OldBootReturned}},
		"the engine is forgotten":  {[]op{at(10, 11, op{Kind: history.Read, Code: engine.CodeNotFound})}, []Breach{RegistrationLost, NotLinearizable}},
		"an update is lost":        {[]op{at(10, 11, register(2, 0, 2, "")), at(12, 13, read(2, 1))}, []Breach{RegistrationLost, NotLinearizable}},
		"an update is seen undone": {[]op{at(10, 20, register(2, 0, 2, "")), at(12, 13, read(2, 2)), at(14, 15, read(2, 1))}, []Breach{NotLinearizable}},
		"a drain is lost":          {[]op{at(10, 11, op{Kind: history.Drain, Boot: 2}), at(12, 13, read(2, 1))}, []Breach{NotLinearizable}},
		"an eviction is lost":      {[]op{at(10, 11, op{Kind: history.Evict, Boot: 2}), at(12, 13, read(2, 1))}, []Breach{NotLinearizable}},
		"the old boot's release ends the new": {
			[]op{at(10, 11, op{Kind: history.Release, Boot: 1}), at(12, 13, down(engine.ReasonStopped))}, []Breach{NotLinearizable},
		},
		"the current boot is refused": {[]op{at(10, 11, register(2, 0, 1, engine.CodeSuperseded))}, []Breach{NotLinearizable}},
		"two boots in one reply":      {[]op{at(10, 11, read(2, 1, func(o *op) { o.Seen.Workers[1].Boot = 1 }))}, []Breach{Mixture}},
		"a rank is missing":           {[]op{at(10, 11, read(2, 1, func(o *op) { o.Seen.Workers = o.Seen.Workers[:1] }))}, []Breach{Mixture}},
		"a payload is torn":           {[]op{at(10, 11, read(2, 1, func(o *op) { o.Seen.Workers[0].Torn = true }))}, []Breach{Mixture}},
		"new data under an old version": {
			[]op{at(10, 11, read(2, 1)), at(12, 13, register(2, 0, 2, "")), at(14, 15, read(2, 2, func(o *op) { o.Seen.Version = seen(2, 1).Version }))},
			[]Breach{Mixture},
		},
		"a generation falls":        {[]op{at(10, 11, read(2, 1, func(o *op) { o.Seen.Generation = 1 }))}, []Breach{GenerationWrong}},
		"a generation changes":      {[]op{at(10, 11, read(2, 1)), at(12, 13, read(2, 1, func(o *op) { o.Seen.Generation++ }))}, []Breach{GenerationWrong}},
		"an outage says not found":  {[]op{at(10, 11, op{Kind: history.Read, Code: engine.CodeNotFound, Stale: true})}, []Breach{OutageAsAnswer}},
		"a good request is invalid": {[]op{at(10, 11, register(2, 0, 1, engine.CodeInvalid))}, []Breach{UnexpectedRefusal}},
		"a live worker exits":       {[]op{at(10, 10, op{Kind: history.Exit, Boot: 2, Code: engine.CodeDown})}, []Breach{WorkerExited}},
		"a table empties":           {[]op{at(10, 10, notice(2, 0))}, []Breach{TableEmptied}},
		"a table goes back":         {[]op{at(10, 10, notice(1, 1))}, []Breach{TableWentBack}},
	} {
		t.Run(name, func(t *testing.T) {
			slices.Sort(c.want)
			if got := breaches(history.History{Ops: append(takeover(), c.then...)}); !slices.Equal(got, c.want) {
				t.Errorf("found %q, want %q", got, c.want)
			}
		})
	}
}

func agreement(seconds int) history.Survey {
	entry := seen(2, 1)
	entry.Workers = nil
	return history.Survey{
		At: time.Duration(seconds) * time.Second, Truth: map[string][]history.Stamp{"p": seen(2, 1).Workers},
		Replicas: map[string]map[string]history.Observation{"a": {"p": seen(2, 1)}, "b": {"p": seen(2, 1)}},
		Tables:   map[string]map[string]history.Observation{"w": {"p": entry}},
	}
}

func TestAWipeExcusesOldBootsOnlyUntilTheFleetAgrees(t *testing.T) {
	h := history.History{
		Ops:     append(takeover(), at(12, 13, register(1, 0, 1, "")), at(14, 15, read(1, 1)), at(21, 22, read(2, 1))),
		Faults:  []history.Fault{{LosesData: true, From: 10 * time.Second}},
		Surveys: []history.Survey{agreement(20)},
	}
	if got := breaches(h); got != nil {
		t.Errorf("found %q while the registry was being rebuilt", got)
	}
	h.Ops = append(h.Ops, at(23, 24, read(1, 1)))
	if got := breaches(h); !slices.Contains(got, OldBootServed) || !slices.Contains(got, NotLinearizable) {
		t.Errorf("found only %q afterwards", got)
	}
}

func TestEachDisagreementFailsASurvey(t *testing.T) {
	for name, plant := range map[string]func(*history.Survey){
		"a replica has old data":   func(s *history.Survey) { s.Replicas["b"]["p"] = seen(2, 0) },
		"a replica has no engine":  func(s *history.Survey) { delete(s.Replicas["a"], "p") },
		"a table has no engine":    func(s *history.Survey) { delete(s.Tables["w"], "p") },
		"a watcher is unsettled":   func(s *history.Survey) { s.Unsettled = []string{"w"} },
		"an old boot was not told": func(s *history.Survey) { s.ReplacedStillRunning = 1 },
	} {
		survey := agreement(20)
		plant(&survey)
		if got := breaches(history.History{Surveys: []history.Survey{survey}}); !slices.Equal(got, []Breach{NotConverged}) {
			t.Errorf("%s: found %q", name, got)
		}
	}
}

func TestAnExpiryIsFalseOnlyIfItsOwnerRenewedOnTimeAndTheRegistryWasSettled(t *testing.T) {
	for name, c := range map[string]struct {
		// Rank 1 renews at these seconds, and gets this answer. Rank 0 is always on time.
		renewals []int
		answer   engine.Code
		settled  bool
		isFalse  bool
	}{
		"answered renewals":      {renewals: []int{1, 2, 3, 4, 5}, settled: true, isFalse: true},
		"refused renewals":       {renewals: []int{1, 2, 3, 4, 5}, answer: engine.CodeUnavailable, settled: true, isFalse: true},
		"an unsettled registry":  {renewals: []int{1, 2, 3, 4, 5}},
		"an owner that paused":   {renewals: []int{1, 4, 5}, settled: true},
		"an owner that was told": {renewals: []int{1, 2, 3, 4, 5}, answer: engine.CodeLeaseNotFound, settled: true},
	} {
		ops := []op{at(0, 0, register(1, 0, 1, "")), at(0, 0, register(1, 1, 1, "")), at(1, 6, op{Kind: history.Renew, Boot: 1})}
		for _, second := range c.renewals {
			ops = append(ops, at(second, second, op{Kind: history.Renew, Boot: 1, Rank: 1, Code: c.answer}))
		}
		ops = append(ops, at(5, 6, op{Kind: history.Read, Settled: c.settled, Seen: history.Observation{Boot: 1, State: engine.Incomplete}}))
		for i := range ops {
			ops[i].Engine = history.SteadyPrefix + "0"
		}
		var f findings
		f.checkExpiries(ops)
		if (len(f) > 0) != c.isFalse {
			t.Errorf("%s: found %v", name, f)
		}
	}
}
