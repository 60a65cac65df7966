package plan

import "github.com/kvregistry/kvregistry/engine"

// Leg is the request that a router sends to one engine.
type Leg struct {
	Name string `json:"name" schema:"Name"`
	// BootID identifies the engine's boot.
	BootID string `json:"boot_id" schema:"UUID"`
	// Endpoint is the engine's URL.
	Endpoint string `json:"endpoint"`
	// DP is the rank as the engine's server counts it: the local rank plus dp_offset.
	DP int `json:"dp"`
	// Headers are added to the request.
	Headers map[string]string `json:"headers"`
	// Body is merged into the request key by key at every depth.
	Body map[string]any `json:"body"`
	// Remove lists the request's fields to drop. None of them is in Body.
	Remove []string `json:"remove"`
	// Forward lists the fields to take from the other leg's reply.
	Forward []string `json:"forward"`
}

func newLeg(e *engine.Summary, dp int) Leg {
	return Leg{
		Name: e.Name, BootID: e.BootID, Endpoint: e.Endpoint, DP: dp + e.Parallel.DPOffset,
		Headers: map[string]string{}, Body: map[string]any{}, Remove: []string{}, Forward: []string{},
	}
}

// Apply returns the JSON body to send on this leg. It drops the fields in
// Remove, merges Body, then merges the fields in Forward that otherReply has.
// Two objects merge key by key, and any other value, null included, replaces.
//
// otherReply may be nil for the leg that goes first. The inputs stay unchanged,
// and share no object or array with the result.
func (l Leg) Apply(request, otherReply map[string]any) map[string]any {
	body := mergeObject(nil, request)
	for _, field := range l.Remove {
		delete(body, field)
	}
	mergeObject(body, l.Body)
	for _, field := range l.Forward {
		if value, ok := otherReply[field]; ok {
			body[field] = merge(body[field], value)
		}
	}
	return body
}

// merge may change base, and copies what it takes from patch.
func merge(base, patch any) any {
	switch patch := patch.(type) {
	case map[string]any:
		object, _ := base.(map[string]any)
		return mergeObject(object, patch)
	case []any:
		list := make([]any, len(patch))
		for i, item := range patch {
			list[i] = merge(nil, item)
		}
		return list
	}
	return patch
}

func mergeObject(base, patch map[string]any) map[string]any {
	if base == nil {
		base = make(map[string]any, len(patch))
	}
	for key, value := range patch {
		base[key] = merge(base[key], value)
	}
	return base
}
