package feed

import (
	"cmp"
	"maps"
	"strings"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// member is a worker that one step takes into account: a candidate, or an entry of the router's list.
type member struct {
	Worker
	key string
	// spec is one pointer for all specs that the pairing rules cannot tell apart. It is nil if unknown.
	spec *engine.Spec
	// mine says that this feed adds and removes the worker. otherSide says that a feed of the other --role does.
	mine, otherSide bool
	// owner and phase are the router's. A candidate has them if listed is set.
	owner Owner
	phase Phase

	// The rest is for candidates. listed says that the router has this boot, or is adding it.
	listed bool
	// wasChosen says that the last step chose it, and checked that it also knew its spec then.
	wasChosen, checked bool
	// guest says that it is seated beside the serving pool, but belongs to another.
	guest bool
	// lapsed says that a settled registry no longer vouches for it.
	lapsed bool
	// held is why it is held back, or nil.
	held *conflict
}

func (m *member) routed() bool { return m.listed && m.phase == Routed }

// seated reports whether the candidate has a place to lose.
func (m *member) seated() bool { return m.wasChosen || m.listed }

// foreign reports whether the worker stays in the router whatever this feed chooses.
func (m *member) foreign() bool { return !m.mine && !m.otherSide }

// FilterMark tells apart the feeds that share an owner's name. It is empty for a filter that selects everything.
func FilterMark(f client.Filter) string {
	if f.Role == "" && f.Model == "" && f.Revision == "" && len(f.Labels) == 0 {
		return ""
	}
	return digest([]any{f.Role, f.Model, f.Revision, f.Labels})
}

func (c *Config) selects(spec *engine.Spec) bool {
	return c.selectsRole(spec.Role) && c.selectsButForRole(spec)
}

func (c *Config) selectsRole(role engine.Role) bool {
	return c.Filter.Role == "" || c.Filter.Role == role || role == engine.Both
}

// selectsButForRole also has the engines of the other role. Another feed is taken to add those, and both must choose one pool.
func (c *Config) selectsButForRole(spec *engine.Spec) bool {
	f := c.Filter
	for key, want := range f.Labels {
		if value, ok := spec.Labels[key]; !ok || value != want {
			return false
		}
	}
	return (f.Model == "" || f.Model == spec.Model.Name) && (f.Revision == "" || f.Revision == spec.Model.Revision)
}

// maySelect is selectsButForRole for a worker whose spec may be unknown.
func (c *Config) maySelect(w Worker) bool {
	if w.Spec != nil {
		return c.selectsButForRole(w.Spec)
	}
	return w.Model == "" || c.Filter.Model == "" || w.Model == c.Filter.Model
}

// manages reports whether a listed worker is this feed's. Feeds with different filters must not remove each other's workers.
func (c *Config) manages(w Listed) bool {
	switch {
	case w.Owner.Name != c.Owner.Name:
		return false
	case c.Owner.Filter == "" || c.Owner == w.Owner:
		return true
	case w.Spec != nil:
		return c.selects(w.Spec)
	default: // A feed with no filter leaves no mark.
		return w.Owner.Filter == "" && c.selectsRole(w.Role) && c.maySelect(w.Worker)
	}
}

// readRouter gives the router's workers their specs, and says whose they are.
func (s *step) readRouter() {
	for _, w := range s.Router.Workers {
		id := w.Boots.firstID()
		w.Spec = cmp.Or(w.Spec, s.specs.live[id])
		if id == "" {
			w.Spec = s.specs.at(w.Key(), w.Role)
		} else if w.Spec == nil {
			w.Spec = s.specs.past[id]
			// What a feed that is gone has left behind must not hold engines back for ever.
			if !w.Healthy && !s.manages(w) {
				w.Spec = nil
			}
		}
		if id != "" && w.Spec != nil {
			s.next.specs[id] = w.Spec
		}
		if !s.Router.ObeysLabels {
			w.Pool = ""
		}
		m := s.newMember(w.Worker)
		m.mine, m.owner, m.phase = s.manages(w), w.Owner, w.Phase
		m.otherSide = !m.mine && w.Owner.Name != "" && !s.selectsRole(w.Role) && s.maySelect(w.Worker)
		s.listed, s.listedAt[m.key] = append(s.listed, m), append(s.listedAt[m.key], m)
	}
}

func (s *step) newMember(w Worker) *member {
	if w.Spec != nil {
		w.Model = w.Spec.Model.Name
	}
	return &member{Worker: w, key: w.Key(), spec: s.specs.intern(w.Spec)}
}

// specIndex finds the specs of workers, which no router keeps.
type specIndex struct {
	// live and past are by boot id.
	live, past map[string]*engine.Spec
	engines    []*engine.Summary
	byEndpoint map[string]*engine.Spec
	fields     []plan.Field
	distinct   map[string]*engine.Spec
	interned   map[*engine.Spec]*engine.Spec
}

func newSpecIndex(t Table, memory Memory) specIndex {
	x := specIndex{
		live: map[string]*engine.Spec{}, past: map[string]*engine.Spec{}, engines: t.Engines,
		fields: plan.Fields(), distinct: map[string]*engine.Spec{}, interned: map[*engine.Spec]*engine.Spec{},
	}
	for _, e := range t.Engines {
		x.live[e.BootID] = &e.Spec
	}
	for _, e := range t.Reports {
		x.past[e.BootID] = &e.Spec
	}
	maps.Copy(x.past, memory.specs)
	return x
}

// at returns the spec of a worker that was added by hand, perhaps in a role that its engine did not register.
func (x *specIndex) at(key string, role engine.Role) *engine.Spec {
	if x.byEndpoint == nil {
		x.byEndpoint = map[string]*engine.Spec{}
		for _, e := range x.engines {
			if hasItsEndpoint(e) {
				x.byEndpoint[engine.CanonicalEndpoint(e.Endpoint)] = &e.Spec
			}
		}
	}
	if x.byEndpoint[key] == nil {
		return nil
	}
	spec := *x.byEndpoint[key]
	spec.Role = role
	return &spec
}

// intern lets a step's cost follow the number of distinct specs.
func (x *specIndex) intern(spec *engine.Spec) *engine.Spec {
	if spec == nil || x.interned[spec] != nil {
		return x.interned[spec]
	}
	var key strings.Builder
	for i := range x.fields {
		key.WriteString(x.fields[i].Value(spec))
		key.WriteByte(0)
	}
	first := cmp.Or(x.distinct[key.String()], spec)
	x.distinct[key.String()], x.interned[spec] = first, first
	return first
}
