// Package validate checks a history against the registry's promises.
package validate

import (
	"fmt"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/kvregistry/kvregistry/test/chaos/history"
	"github.com/kvregistry/kvregistry/test/chaos/model"
)

// searchTime bounds porcupine on one engine in one segment.
const searchTime = 30 * time.Second

// Breach is a way to break a promise.
type Breach string

// The breaches.
const (
	OldBootServed        Breach = "an old boot was served as fresh"
	OldBootReturned      Breach = "a superseded boot registered or renewed"
	RegistrationLost     Breach = "an acknowledged registration was lost"
	GenerationWrong      Breach = "generations do not order the boots"
	Mixture              Breach = "a reply mixed boots or versions"
	OutageAsAnswer       Breach = "an outage passed for an answer"
	UnexpectedRefusal    Breach = "a request got an unexpected refusal"
	WorkerExited         Breach = "a live worker's registration gave up"
	TableEmptied         Breach = "a watcher's table emptied"
	TableWentBack        Breach = "a watcher went back to an older boot"
	HealthyEngineDropped Breach = "a feed dropped an engine that stayed healthy"
	FalseExpiry          Breach = "a settled registry expired a lease that was renewed on time"
	QuietTenantHurt      Breach = "a quiet namespace met a refusal or an expiry"
	NotConverged         Breach = "replicas and watchers did not converge"
	NotLinearizable      Breach = "the history is not linearizable"
	Undecided            Breach = "porcupine ran out of time"
)

// Violation is one breach, with what shows it.
type Violation struct {
	Breach   Breach
	Evidence string
}

func (v Violation) String() string { return string(v.Breach) + ": " + v.Evidence }

type findings []Violation

func (f *findings) add(b Breach, format string, args ...any) {
	*f = append(*f, Violation{b, fmt.Sprintf(format, args...)})
}

// Check returns every violation in h.
func Check(h history.History) []Violation {
	var f findings
	f.checkReplies(h.Ops)
	f.checkClients(h.Ops)
	f.checkExpiries(h.Ops)
	for _, survey := range h.Surveys {
		for _, problem := range Disagreements(survey) {
			f.add(NotConverged, "at %.3f s, %s", survey.At.Seconds(), problem)
		}
	}
	for _, segment := range h.Segments() {
		f.checkOrder(segment)
		f.checkGenerations(segment)
		f.checkTables(segment)
		if result := model.Check(segment, searchTime); result != porcupine.Ok {
			breach := NotLinearizable
			if result == porcupine.Unknown {
				breach = Undecided
			}
			f.add(breach, "%s, from %.3f s", segment.Engine, segment.From.Seconds())
		}
	}
	return f
}
