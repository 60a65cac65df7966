package store

import (
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// Release is what a rollout changes. A part that the spec does not give is empty.
type Release struct {
	Model    string `json:"model"`
	Revision string `json:"revision,omitzero"`
	// Weights is left out where a revision names them.
	Weights       string `json:"weights,omitzero"`
	EngineVersion string `json:"engine_version,omitzero"`
}

// ReleaseOf returns a spec's release.
func ReleaseOf(spec *engine.Spec) Release {
	r := Release{Model: spec.Model.Name, Revision: spec.Model.Revision, EngineVersion: spec.KV.EngineVersion}
	if r.Revision == "" || r.Revision == "main" {
		r.Weights = spec.Model.Weights
	}
	return r
}

// Tenure is a run of a name's boots with one release.
type Tenure struct {
	Release
	// Since is the start of the first of them.
	Since time.Time `json:"since"`
	// Changed says that the name had another release before.
	Changed bool `json:"changed,omitzero"`
}

// TenureWith returns the tenure that the current boot belongs to, if it has that release.
func (r *Record) TenureWith(release Release) Tenure {
	if r.LastTenure != nil && r.LastTenure.Release == release {
		return *r.LastTenure
	}
	return Tenure{Release: release, Since: r.Boot.StartedAt, Changed: r.LastTenure != nil}
}
