package routers

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// Scope says which of its owner's workers a feed manages. Feeds with different
// filters share the default owner, and must not remove each other's workers.
type Scope struct {
	filter client.Filter
	// mark is the value of labelFilter. It is empty if the feed manages all of its owner's workers.
	mark string
	// specs has the namespace's engines that are not down, by boot id.
	specs map[string]*engine.Spec
	// selected and wasSelected hold the listed boots that the filter selects, in this step
	// and the last, so that a worker is still known as ours when its engine is gone.
	selected, wasSelected map[string]bool
}

func newScope(filter client.Filter, sharedOwner bool) *Scope {
	s := &Scope{filter: filter}
	if sharedOwner && filters(filter) {
		s.mark = digest([]any{filter.Role, filter.Model, filter.Revision, filter.Labels})
	}
	return s
}

func filters(f client.Filter) bool {
	return f.Role != "" || f.Model != "" || f.Revision != "" || len(f.Labels) > 0
}

// update starts a step.
func (s *Scope) update(namespace []engine.Summary) {
	s.specs, s.selected, s.wasSelected = map[string]*engine.Spec{}, map[string]bool{}, s.selected
	for i := range namespace {
		s.specs[namespace[i].BootID] = &namespace[i].Spec
	}
}

// manages is asked about the owner's workers only. mark is the worker's labelFilter.
func (s *Scope) manages(t Target, mark string) bool {
	if s.mark == "" || mark == s.mark {
		return true
	}
	id := t.Boots.firstID()
	if spec := s.specs[id]; spec != nil {
		s.selected[id] = s.selects(spec)
	} else {
		s.selected[id] = s.wasSelected[id]
	}
	// A feed with no filter leaves no mark.
	return s.selected[id] || mark == "" && s.specs[id] == nil && s.selectsRole(t.Role)
}

func (s *Scope) selects(spec *engine.Spec) bool {
	return s.selectsRole(spec.Role) && s.selectsButForRole(spec)
}

func (s *Scope) selectsRole(role engine.Role) bool {
	return s.filter.Role == "" || s.filter.Role == role
}

func (s *Scope) selectsButForRole(spec *engine.Spec) bool {
	f := s.filter
	for key, want := range f.Labels {
		if value, ok := spec.Labels[key]; !ok || value != want {
			return false
		}
	}
	return (f.Model == "" || f.Model == spec.Model.Name) && (f.Revision == "" || f.Revision == spec.Model.Revision)
}

// isOtherSide reports whether only --role keeps the engine from this feed. Another
// feed is taken to add such engines, and the two must choose the same pool.
func (s *Scope) isOtherSide(spec *engine.Spec) bool {
	return !s.selectsRole(spec.Role) && s.selectsButForRole(spec)
}

// digest is a short name for a value that can be written as JSON.
func digest(v any) string {
	text, _ := json.Marshal(v)
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:8])
}
