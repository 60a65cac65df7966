package feed

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/probe"
)

func works(took time.Duration) func(time.Duration) probe.Result {
	return func(age time.Duration) probe.Result {
		if age < took {
			return probe.Result{Failure: &probe.Failure{Leg: engine.Prefill, How: "got no answer"}}
		}
		return probe.Result{Done: true, Took: took}
	}
}

func fails(inconclusive bool) func(time.Duration) probe.Result {
	return func(time.Duration) probe.Result {
		return probe.Result{Done: true, Failure: &probe.Failure{Leg: engine.Decode, How: "got status 500", Inconclusive: inconclusive}}
	}
}

func verifyingBench(fleet string) *bench {
	b := newBench(Traits{HandsOver: true})
	b.Dials, b.Verify, b.SwitchAfter = true, true, 3*time.Second
	b.setFleet(fleet)
	b.answerWith("", nil, works(0))
	return b
}

// answerWith has requests through any of the named engines end in one way, and all others in another.
func (b *bench) answerWith(names string, theirs, others func(time.Duration) probe.Result) {
	b.answer = func(r Request, age time.Duration) probe.Result {
		if named := strings.Fields(names); slices.Contains(named, r.Producer.Name) || slices.Contains(named, r.Consumer.Name) {
			return theirs(age)
		}
		return others(age)
	}
}

// secondsUntil returns -1 if the router has not got the engine after two minutes.
func (b *bench) secondsUntil(name string) int {
	for n := range 120 {
		if strings.Contains(b.after(1), name) {
			return n
		}
	}
	return -1
}

func TestWhenANewEngineIsFed(t *testing.T) {
	const never = 1000 * time.Hour
	for name, test := range map[string]struct {
		its, others func(time.Duration) probe.Result
		seconds     int
	}{
		"it works":                         {works(0), works(0), 1},
		"it fails":                         {fails(false), works(0), -1},
		"it hangs":                         {works(never), works(0), -1},
		"its first request is slow":        {works(14 * time.Second), works(0), 14},
		"the feed cannot ask it":           {fails(true), works(0), 1},
		"the feed has no key":              {fails(true), fails(true), 1},
		"the request fails for everyone":   {fails(false), fails(false), 2},
		"the request hangs for everyone":   {works(never), works(never), 10},
		"the fleet is busy":                {works(never), works(5 * time.Second), 10},
		"it fails while the fleet is busy": {fails(false), works(5 * time.Second), -1},
	} {
		for _, newcomer := range []string{"pA2", "dA2"} {
			t.Run(name+"/"+newcomer, func(t *testing.T) {
				b := verifyingBench("+pA1 +dA1 " + newcomer)
				b.answerWith(newcomer, test.its, test.others)
				if got := b.secondsUntil(newcomer); got != test.seconds || b.removals > 0 {
					t.Errorf("it is fed after %d s, want %d, with %d removals: %+v", got, test.seconds, b.removals, b.last.Report)
				}
			})
		}
	}
}

func TestAFailedEngineIsNamedWithItsLegAndFedOnceItIsMended(t *testing.T) {
	b := verifyingBench("+pA1 +dA1 pA2")
	b.answerWith("pA2", fails(false), works(0))
	b.after(3600)
	if out := b.last.LeftOut; len(out) != 1 || out[0].Kind != Failed || out[0].Leg != engine.Decode || out[0].Against != "dA1" {
		t.Fatalf("left out: %+v", out)
	}
	if trials := len(b.sentAt) / 3; trials > 65 {
		t.Errorf("%d trials in an hour, want about one a minute", trials)
	}
	b.answerWith("", nil, works(0))
	if got := b.secondsUntil("pA2"); got < 0 || got > 62 {
		t.Errorf("it is fed after %d s, want a minute at most", got)
	}
}

func TestAHoldEndsWhenTheProbeBreaksForEveryone(t *testing.T) {
	b := verifyingBench("+pA1 +dA1 pA2")
	b.answerWith("pA2", fails(false), works(0))
	b.expect(t, "dA1 pA1")
	b.answerWith("", nil, fails(true))
	if before, later := b.after(590), b.after(15); before != "dA1 pA1" || later != "dA1 pA1 pA2" {
		t.Errorf("the router has %q, and then %q", before, later)
	}
}

func TestNothingIsSent(t *testing.T) {
	for name, test := range map[string]struct {
		fleet  string
		change func(*Config)
	}{
		"while no pool serves":         {fleet: "pA1 dA1 pA2"},
		"to a doubtful pair":           {fleet: "+pA1 +dA1 p02"},
		"to an engine with no partner": {fleet: "+pA1 +dA1 pB1"},
		"to a regular worker":          {fleet: "+rA1 +pA1 +dA1 rA2"},
		"after a restart of the feed":  {fleet: "+pA1 +dA1 +pA2"},
		"with --verify off":            {"+pA1 +dA1 pA2", func(c *Config) { c.Verify = false }},
		"with --on-expiry remove":      {"+pA1 +dA1 pA2", func(c *Config) { c.Dials = false }},
	} {
		t.Run(name, func(t *testing.T) {
			b := verifyingBench(test.fleet)
			if test.change != nil {
				test.change(&b.Config)
			}
			if first, later := b.after(1), b.after(20); first != later || len(b.sentAt) > 0 {
				t.Errorf("the router has %q and then %q, after the requests %v", first, later, b.sentAt)
			}
		})
	}
}

func TestABootThatFlapsIsTriedOnce(t *testing.T) {
	b := verifyingBench("+pA1 +dA1 pA2")
	for range 3 {
		b.expect(t, "dA1 pA1 pA2")
		b.setFleet("pA1 dA1 ?pA2")
		b.expect(t, "dA1 pA1")
		b.setFleet("pA1 dA1 pA2")
	}
	if len(b.sentAt) != 1 {
		t.Errorf("sent: %v", b.sentAt)
	}
}

func TestNoSwitchToAPoolThatCannotTransfer(t *testing.T) {
	b := verifyingBench("+pA1 +dA1 pB1 pB2 dB1 dB2")
	b.SwitchAfter = 0
	b.answerWith("dB1 dB2", works(time.Hour), works(0))
	b.after(2)
	if b.last.LeftOut[0].Kind != Held {
		t.Errorf("an engine of another pool is said to wait: %+v", b.last.LeftOut)
	}
	if got := b.after(200); got != "dA1 pA1" || b.removals > 0 {
		t.Fatalf("the router has %q after %d removals", got, b.removals)
	}
	b.answerWith("dB2", fails(false), works(0))
	if got := b.after(200); got != "dB1 pB1 pB2" {
		t.Errorf("the router has %q: %+v", got, b.last.Report)
	}
}

func TestASwitchForALostSideLeavesOutWhatHasFailed(t *testing.T) {
	b := verifyingBench("+pA1 +dA1 pB1 pB2 dB1")
	b.SwitchAfter = time.Hour
	b.answerWith("pB2", fails(false), works(0))
	b.after(60)
	b.setFleet("~pA1 dA1 pB1 pB2 dB1")
	if got := b.after(1); got != "dB1 pB1" {
		t.Errorf("the router has %q: %+v", got, b.last.Report)
	}
	b.expect(t, "dB1 pB1")
}

func TestAFailedEngineIsBetterThanNoneUntilAnotherServes(t *testing.T) {
	b := verifyingBench("+pA1 +dA1 pA2")
	b.answerWith("pA2", fails(false), works(0))
	b.expect(t, "dA1 pA1")
	b.setFleet("~pA1 dA1 pA2")
	if got := b.after(1); got != "dA1 pA2" {
		t.Fatalf("the router has %q", got)
	}
	b.setFleet("dA1 pA2 pA3")
	b.expect(t, "dA1 pA3")
}

func TestALargeScaleUpIsBoundedAndNotHeldUp(t *testing.T) {
	fleet := "+pA1 +dA1"
	for i := range 200 {
		fleet += fmt.Sprint(" dA1", i)
	}
	b := verifyingBench(fleet)
	b.answerWith("", nil, works(time.Hour))
	for range 11 {
		b.step()
		if len(b.last.Send) > 3*maxTrials {
			t.Fatalf("%d requests are out", len(b.last.Send))
		}
	}
	if got := len(b.router()); got != 202 {
		t.Errorf("the router has %d workers after 10 s", got)
	}
}
