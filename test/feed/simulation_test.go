package feed

import (
	"flag"
	"strings"
	"testing"
	"time"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the seed of the first run")
	runs      = flag.Uint64("runs", 50, "how many runs to make")
)

const (
	runTime = 3 * time.Minute
	// traceLines is how much of a failed run is shown.
	traceLines = 60
)

func simulate(seed uint64, counts map[string]int) *world {
	w := newWorld(seed)
	w.counts = counts
	// Some fleets change all the time, and others leave room for a pool to stay larger.
	eventEvery := pick(w.random, 1, 3, 6)
	for range slots {
		w.randomEvent()
	}
	for end := w.now.Add(runTime); w.now.Before(end) && w.broken == ""; w.advance() {
		if w.random.IntN(eventEvery) == 0 {
			w.randomEvent()
		}
	}
	if w.broken == "" {
		w.calm()
		w.checkCalm()
	}
	return w
}

func TestDecideKeepsItsInvariants(t *testing.T) {
	counts := map[string]int{}
	for seed := *firstSeed; seed < *firstSeed+*runs; seed++ {
		if w := simulate(seed, counts); w.broken != "" {
			t.Fatalf("broken: %s: %s\nrepeat with -seed %d -runs 1: %s, --pairing %s, dials %v, probe %d\n%s", w.broken, w.evidence,
				seed, w.kind, w.config.Pairing, w.config.Dials, w.probeFault, strings.Join(w.trace[max(0, len(w.trace)-traceLines):], "\n"))
		}
	}
	t.Logf("%d runs: %v", *runs, counts)
	for _, what := range []string{
		"engines that left in a switch to a larger pool", "hand-overs", "workers kept on probes",
		"engines left out as held", "engines left out as refused", "engines left out as waiting", "engines left out as failed",
		"boots that passed after a failure", "trials with a probe that is broken for everyone",
	} {
		if counts[what] == 0 && *runs >= 50 {
			t.Errorf("the runs had no %s", what)
		}
	}
}
