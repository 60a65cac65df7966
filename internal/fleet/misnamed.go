package fleet

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// ServedNameAdvice mends a Misnamed pair. vLLM and SGLang spell the flag alike.
const ServedNameAdvice = "Give both engines the same `--served-model-name`, or their agents the same `--model`."

// maxCandidates keeps the search linear where many models share a path, as in containers.
const maxCandidates = 16

// Misnamed is an engine whose model lacks the other side, and an engine of that side
// which loads the same checkpoint under another model name.
type Misnamed struct{ Engine, Other *engine.Summary }

func (m Misnamed) String() string {
	return fmt.Sprintf("%s loads the same checkpoint as %s, but serves it as %q and not as %q",
		m.Other.Name, m.Engine.Name, m.Other.Model.Name, m.Engine.Model.Name)
}

// SameCheckpoint goes by the digests of the weights where both specs have one, and otherwise by the path.
func SameCheckpoint(a, b *engine.Spec) bool {
	if a.Model.Weights != "" && b.Model.Weights != "" {
		return a.Model.Weights == b.Model.Weights
	}
	return checkpointPath(a) == checkpointPath(b)
}

// checkpointPath falls back on the model's name, as an engine that was given no name serves under its path.
func checkpointPath(s *engine.Spec) string { return path.Clean(cmp.Or(s.KV.ModelPath, s.Model.Name)) }

// FindMisnamed returns at most one pair for each model, by the name of the model that lacks a side.
// A side whose engines have crashed or are still starting is not lacking, as it needs no other name.
func FindMisnamed(engines []*engine.Summary) map[string]Misnamed {
	var live []*engine.Summary
	sides := map[Side]bool{}
	for _, s := range engines {
		if s.Model.Name == "" || s.Role == "" || s.EndedForGood() && s.Reason != engine.ReasonCrashed {
			continue
		}
		sides[Side{Model: s.Model.Name, Role: s.Role}] = true
		if s.State != engine.Down {
			live = append(live, s)
		}
	}
	otherRole := map[engine.Role]engine.Role{engine.Prefill: engine.Decode, engine.Decode: engine.Prefill}
	lonely := slices.DeleteFunc(slices.Clone(live), func(s *engine.Summary) bool {
		return sides[Side{Model: s.Model.Name, Role: engine.Both}] || sides[Side{Model: s.Model.Name, Role: otherRole[s.Role]}]
	})
	if len(lonely) == 0 {
		return nil
	}

	byName := func(a, b *engine.Summary) int { return strings.Compare(a.Name, b.Name) }
	slices.SortFunc(live, byName)
	slices.SortFunc(lonely, byName)
	type clue struct {
		role          engine.Role
		pathOrWeights string
	}
	candidates := map[clue][]*engine.Summary{}
	for _, s := range live {
		for _, key := range []clue{{s.Role, checkpointPath(&s.Spec)}, {s.Role, s.Model.Weights}} {
			if key.pathOrWeights != "" && len(candidates[key]) < maxCandidates {
				candidates[key] = append(candidates[key], s)
			}
		}
	}
	found := map[string]Misnamed{}
	for _, s := range slices.Backward(lonely) {
		role := otherRole[s.Role]
		others := slices.Concat(candidates[clue{role, s.Model.Weights}], candidates[clue{role, checkpointPath(&s.Spec)}])
		if i := slices.IndexFunc(others, func(other *engine.Summary) bool { return SameCheckpoint(&s.Spec, &other.Spec) }); i >= 0 {
			found[s.Model.Name] = Misnamed{s, others[i]}
		}
	}
	return found
}
