// Package history is the record of a fault run: what was asked, what was
// answered, and when.
package history

import (
	"fmt"
	"sync"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// Ranks is the size of every engine. Each rank is a process with its own lease.
	Ranks = 2
	// TTL is that of every lease. It is short, so that faults outlast it.
	TTL = 3 * time.Second
	// SteadyPrefix starts the names of the engines that never restart or change.
	SteadyPrefix = "steady-"
)

// Kind says what an Op is.
type Kind string

// Requests to a replica.
const (
	Register Kind = "register"
	Renew    Kind = "renew"
	Release  Kind = "release"
	Evict    Kind = "evict"
	Drain    Kind = "drain"
	Undrain  Kind = "undrain"
	Read     Kind = "read"
)

// Things that happen in the clients.
const (
	// Retire is the moment from which a boot is meant to end.
	Retire Kind = "retire"
	// Exit is a registration giving up for good.
	Exit Kind = "exit"
	// Notice is a change in a watcher's table.
	Notice Kind = "notice"
)

// Op is one request with its answer, or one event. Times are since the run began.
type Op struct {
	Kind         Kind
	Engine       string
	Via          string // the replica, or the watcher
	Call, Return time.Duration

	// Boot is the subject, or a read's pin. A name's boots are numbered from 1,
	// and each starts only after the one before it was acknowledged.
	Boot int `json:",omitzero"`
	// Rank and Epoch say which data a registration carries.
	Rank   int  `json:",omitzero"`
	Epoch  int  `json:",omitzero"`
	Cached bool `json:",omitzero"`

	// Code is empty for a success. No answer at all is engine.CodeUnavailable.
	Code    engine.Code `json:",omitzero"`
	Stale   bool        `json:",omitzero"`
	Settled bool        `json:",omitzero"`
	Seen    Observation `json:",omitzero"`
	// Entries is the size of a watcher's table after a Notice.
	Entries int `json:",omitzero"`
}

// Observation is what an answer, or a refusal, shows of an engine. Parts that it
// does not show are zero.
type Observation struct {
	Boot       int          `json:",omitzero"`
	Generation int64        `json:",omitzero"`
	Version    string       `json:",omitzero"`
	State      engine.State `json:",omitzero"`
	Reason     string       `json:",omitzero"`
	Drained    bool         `json:",omitzero"`
	// Workers is not nil for a lookup that succeeded.
	Workers []Stamp `json:",omitzero"`
}

// Stamp is whose data a worker holds.
type Stamp struct {
	Boot, Rank, Epoch int
	// Torn means that the data is not, byte for byte, what that worker published.
	Torn bool `json:",omitzero"`
}

// EndedForGood reports whether the boot is shown as down and unable to return.
func (o Observation) EndedForGood() bool {
	return (&engine.Summary{State: o.State, Reason: o.Reason}).EndedForGood()
}

// Request reports whether the Op went to a replica.
func (o Op) Request() bool { return o.Kind != Retire && o.Kind != Exit && o.Kind != Notice }

// Indeterminate reports whether the answer does not say what happened. etcd may store
// the very write that fills its quota, and refuse it too.
func (o Op) Indeterminate() bool {
	return o.Code == engine.CodeUnavailable || o.Code == engine.CodeStoreFull || o.Code == engine.CodeRateLimited
}

// Fresh reports whether the Op is a read that claims to reflect every acknowledged write.
func (o Op) Fresh() bool { return o.Kind == Read && !o.Cached && !o.Stale && !o.Indeterminate() }

func (o Op) String() string {
	return fmt.Sprintf("[%.3f s, %.3f s] %s %s boot %d via %s: code %q, saw %+v",
		o.Call.Seconds(), o.Return.Seconds(), o.Kind, o.Engine, o.Boot, o.Via, o.Code, o.Seen)
}

// Survey is what everyone believes while the faults are healed and no engine restarts.
type Survey struct {
	At time.Duration
	// Truth has the data that each engine's latest boot holds.
	Truth map[string][]Stamp
	// Replicas has fresh lookups, and Tables the watchers' entries, by observer and engine.
	Replicas, Tables map[string]map[string]Observation
	// Unsettled are the observers whose view is not settled.
	Unsettled []string
	// ReplacedStillRunning counts the processes of replaced boots that have not been told.
	ReplacedStillRunning int
}

// Fault is one injected fault.
type Fault struct {
	Name, Target string
	From, To     time.Duration
	// LosesData marks a wipe or a restore.
	LosesData bool `json:",omitzero"`
}

// History is a whole run.
type History struct {
	Ops     []Op
	Faults  []Fault
	Surveys []Survey
}

// Log collects a History from many goroutines.
type Log struct {
	began    time.Time
	mu       sync.Mutex
	history  History
	answered int
}

// NewLog starts the run's clock.
func NewLog() *Log { return &Log{began: time.Now()} }

// Now is the time since the run began.
func (l *Log) Now() time.Duration { return time.Since(l.began) }

// Add records an Op that has just returned. An event needs no Call.
func (l *Log) Add(op Op) {
	op.Return = l.Now()
	l.mu.Lock()
	defer l.mu.Unlock()
	if !op.Request() {
		op.Call = op.Return
	} else if op.Code != engine.CodeUnavailable {
		l.answered++
	}
	l.history.Ops = append(l.history.Ops, op)
}

// AddFault records a fault that has just been healed.
func (l *Log) AddFault(f Fault) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f.To = l.Now()
	l.history.Faults = append(l.history.Faults, f)
}

// AddSurvey records a survey that has just been taken.
func (l *Log) AddSurvey(s Survey) {
	l.mu.Lock()
	defer l.mu.Unlock()
	s.At = l.Now()
	l.history.Surveys = append(l.history.Surveys, s)
}

// Progress counts the faults, and the requests that got an answer other than "unavailable".
func (l *Log) Progress() (faults, answered int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.history.Faults), l.answered
}

// History returns the record so far.
func (l *Log) History() History {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.history
}
