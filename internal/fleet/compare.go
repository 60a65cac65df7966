package fleet

import (
	"fmt"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// FieldValues is a field that the pairing rules read, as two specs give it. An empty value was not given.
type FieldValues struct {
	// Field is a path in a spec, such as kv.dtype.
	Field string `json:"field"`
	// Producer is the producer's value.
	Producer string `json:"producer"`
	// Consumer is the consumer's value.
	Consumer string `json:"consumer"`
}

// Compare returns the fields of plan's table that at least one spec gives.
func Compare(producer, consumer *engine.Spec) (given []FieldValues) {
	for _, f := range plan.Fields() {
		if v := (FieldValues{f.Name, f.Value(producer), f.Value(consumer)}); v.Producer != "" || v.Consumer != "" {
			given = append(given, v)
		}
	}
	return given
}

// ModelName names a model in messages, with as much as tells its pools apart.
func ModelName(name, revision, weights string) string {
	if revision != "" {
		name += "@" + revision
	}
	if weights != "" {
		name += " (weights " + ShortWeights(weights) + ")"
	}
	return name
}

// ShortWeights abbreviates a digest of weights, METHOD:DIGEST, as git does a commit.
func ShortWeights(weights string) string {
	digest := weights[strings.LastIndexByte(weights, ':')+1:]
	return fmt.Sprintf("%.12s", digest)
}
