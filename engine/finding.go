package engine

import "time"

// Severity says what a finding means for serving.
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

// Finding is one thing that is wrong now. docs/troubleshooting.md lists the codes, which are stable.
type Finding struct {
	Code     string   `json:"code"`
	Severity Severity `json:"severity"`
	// Detail says what is wrong, and Advice what to do.
	Detail string `json:"detail"`
	Advice string `json:"advice"`
	// Engines are the sorted names of those that have the finding.
	Engines []string `json:"engines"`
	// Model and Revision are set where the finding is about a whole model, or one revision of it.
	Model    string `json:"model,omitzero"`
	Revision string `json:"revision,omitzero"`
	// Producer and Consumer name a pair that shows the problem.
	Producer string `json:"producer,omitzero"`
	Consumer string `json:"consumer,omitzero"`
	// Since is when it began, where the registry knows that.
	Since time.Time `json:"since,omitzero"`
}

// Findings is the state of a namespace, as an operator wants it first.
type Findings struct {
	// Findings has the gravest first, and among those the newest.
	Findings []Finding `json:"findings"`
	// Restarts are those of the last hour, the latest first.
	Restarts []Restart `json:"restarts"`
}

// Restart says how often an engine has restarted lately.
type Restart struct {
	Engine string    `json:"engine"`
	Times  int       `json:"times"`
	LastAt time.Time `json:"last_at"`
	// After is how the boot before the last restart ended, while the history has it.
	After string `json:"after,omitzero"`
}
