package engine

import (
	"slices"
	"time"
)

// Severity says what a finding means for serving: "critical" stops it, and "warning" endangers it.
type Severity string

// The severities, the gravest first.
const (
	// SeverityCritical stops serving.
	SeverityCritical Severity = "critical"
	// SeverityWarning endangers it.
	SeverityWarning Severity = "warning"
	// SeverityInfo is worth knowing.
	SeverityInfo Severity = "info"
)

// Compare orders severities, the gravest first.
func (s Severity) Compare(other Severity) int {
	gravity := []Severity{SeverityCritical, SeverityWarning, SeverityInfo}
	return slices.Index(gravity, s) - slices.Index(gravity, other)
}

// Finding is one thing that is wrong now.
type Finding struct {
	// Namespace is absent for a finding about the registry itself.
	Namespace string `json:"namespace,omitzero" schema:"Name"`
	// Code is stable. Later releases may add codes.
	Code     string   `json:"code"`
	Severity Severity `json:"severity"`
	// Detail says what is wrong.
	Detail string `json:"detail"`
	// Advice says what to do.
	Advice string `json:"advice"`
	// Engines are the sorted names of those that have the finding.
	Engines []string `json:"engines" schema:"Name"`
	// Model is set where the finding is about a whole model.
	Model string `json:"model,omitzero"`
	// Revision is set where the finding is about one revision of the model.
	Revision string `json:"revision,omitzero"`
	// Producer is the producer of a pair that shows the problem.
	Producer string `json:"producer,omitzero" schema:"Name"`
	// Consumer is the consumer of that pair.
	Consumer string `json:"consumer,omitzero" schema:"Name"`
	// Router is set where the finding comes from a feed's report.
	Router string `json:"router,omitzero"`
	// Since is when it began, where the registry knows that.
	Since time.Time `json:"since,omitzero"`
}

// Findings is the state of a namespace, as an operator wants it first.
type Findings struct {
	// Findings has the gravest first, and among those the newest.
	Findings []Finding `json:"findings"`
	// Restarts are those of the last hour, the latest first.
	Restarts []Restart `json:"restarts"`
	// Rollouts are in the order of their models.
	Rollouts []Rollout `json:"rollouts,omitempty"`
}

// Rollout says how far a model's engines have gone over to the revision, weights or engine version that came in last.
type Rollout struct {
	Namespace string `json:"namespace" schema:"Name"`
	// Model is the model's served name.
	Model string `json:"model"`
	// Release says in words what they go over to.
	Release string `json:"release"`
	// Engines counts the model's live engines, with those that are still loading.
	Engines int `json:"engines"`
	// Updated counts those that have the release.
	Updated int `json:"updated"`
	// Ready counts the updated ones that are ready.
	Ready int `json:"ready"`
}

// Restart says how often an engine has restarted lately.
type Restart struct {
	Namespace string `json:"namespace" schema:"Name"`
	Engine    string `json:"engine" schema:"Name"`
	// Times counts the restarts.
	Times int `json:"times"`
	// LastAt is the time of the last restart.
	LastAt time.Time `json:"last_at"`
	// After is how the boot before the last restart ended, while the history has it.
	After string `json:"after,omitzero" schema:"EndReason"`
}
