// Package wire holds the JSON bodies that only the HTTP API has. Their comments become descriptions in openapi.json.
package wire

import (
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/fleet"
	"github.com/kvregistry/kvregistry/plan"
)

// Problem is an RFC 9457 document.
type Problem struct {
	// Type is always "about:blank".
	Type string `json:"type"`
	// Title is the text of the HTTP status.
	Title string `json:"title"`
	// Status is the HTTP status.
	Status int `json:"status"`
	engine.Error
}

// TargetGroup is an entry of Prometheus's HTTP service discovery.
type TargetGroup struct {
	// Targets has the host and port of an engine's endpoint.
	Targets []string `json:"targets"`
	// Labels are `__meta_kvregistry_*`, and `__scheme__` for HTTPS.
	Labels map[string]string `json:"labels"`
}

// Plan says whether two engines can pair, and how.
type Plan struct {
	plan.Plan
	// Fields are those that the rules read and at least one side gives.
	Fields []fleet.FieldValues `json:"fields"`
}

// Pools divides the ready engines. Each is in one pool, or is unpaired.
type Pools struct {
	plan.Pools
	// Conflicts are those among the live engines that the filters select.
	Conflicts []plan.Conflict `json:"conflicts,omitempty"`
	// Gaps are the sides that the engine named by "without" would leave unserved.
	Gaps    []fleet.Gap `json:"gaps,omitempty"`
	Settled bool        `json:"settled" schema:"Settled"`
}

// TransferRequest asks for the two legs of one request.
type TransferRequest struct {
	Producer string `json:"producer" schema:"Name"`
	Consumer string `json:"consumer" schema:"Name"`
	// ProducerDP is the producer's DP rank. It is picked at random when absent.
	ProducerDP *int `json:"producer_dp,omitzero" jsonschema:"minimum=0"`
	// ConsumerDP is the consumer's DP rank. It is picked at random when absent.
	ConsumerDP *int `json:"consumer_dp,omitzero" jsonschema:"minimum=0"`
	// CallbackURL is where an ascend-layerwise consumer calls the router back.
	CallbackURL string `json:"callback_url,omitzero"`
}
