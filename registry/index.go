package registry

import (
	"cmp"
	"iter"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/lease"
)

// index holds the watched keys, arranged for reading. The view's lock guards it.
type index struct {
	spaces   map[string]*space
	holdings map[lease.ID]*holding
	// dirty lists the entries whose boot is out of date.
	dirty []*entry
}

// space is one namespace.
type space struct {
	entries   map[string]*entry
	endpoints map[endpoint]*claims
	// engineIDs maps an id to the names that have it, or had it in a remembered boot.
	engineIDs map[string][]*entry
	states    map[engine.State]int
	bytes     int64
}

// entry is one name.
type entry struct {
	ref
	space    *space
	fence    int64 // the revision of the name's last commit
	record   *record
	holdings map[lease.ID]*holding // of any boot
	boot     *Boot                 // nil without a record
	ids      []string              // as entered in space.engineIDs
	dirty    bool
}

type endpoint struct {
	url      string
	dpOffset int
}

// claims are the names that give one endpoint.
type claims struct {
	all    []*entry
	latest *entry
}

func endpointOf(s *engine.Spec) endpoint { return endpoint{s.Endpoint, s.Parallel.DPOffset} }

func newIndex() *index {
	return &index{spaces: map[string]*space{}, holdings: map[lease.ID]*holding{}}
}

func (x *index) entry(at ref) *entry {
	if s := x.spaces[at.namespace]; s != nil {
		return s.entries[at.name]
	}
	return nil
}

func (x *index) boot(at ref) *Boot {
	if e := x.entry(at); e != nil {
		return e.boot
	}
	return nil
}

// boots yields a namespace's engines in no order.
func (x *index) boots(namespace string) iter.Seq[*Boot] {
	return func(yield func(*Boot) bool) {
		if s := x.spaces[namespace]; s != nil {
			for _, e := range s.entries {
				if e.boot != nil && !yield(e.boot) {
					return
				}
			}
		}
	}
}

// touch returns the name's entry, made if need be, and marks it dirty.
func (x *index) touch(at ref) *entry {
	s := x.spaces[at.namespace]
	if s == nil {
		s = &space{entries: map[string]*entry{}, endpoints: map[endpoint]*claims{}, engineIDs: map[string][]*entry{}, states: map[engine.State]int{}}
		x.spaces[at.namespace] = s
	}
	e := s.entries[at.name]
	if e == nil {
		e = &entry{ref: at, space: s, holdings: map[lease.ID]*holding{}}
		s.entries[at.name] = e
	}
	if !e.dirty {
		e.dirty = true
		x.dirty = append(x.dirty, e)
	}
	return e
}

// setRecord stores a name's record, or with nil removes it.
func (x *index) setRecord(at ref, rec *record) {
	e := x.touch(at)
	old := e.record
	e.record = rec
	if old != nil && old.Spec.Endpoint != "" {
		c := e.space.endpoints[endpointOf(&old.Spec)]
		c.all = slices.DeleteFunc(c.all, func(other *entry) bool { return other == e })
		if x.elect(c); c.latest == nil {
			delete(e.space.endpoints, endpointOf(&old.Spec))
		}
	}
	if rec != nil && rec.Spec.Endpoint != "" {
		c := cmp.Or(e.space.endpoints[endpointOf(&rec.Spec)], new(claims))
		e.space.endpoints[endpointOf(&rec.Spec)] = c
		c.all = append(c.all, e)
		x.elect(c)
	}
}

// elect gives the endpoint to its latest boot.
func (x *index) elect(c *claims) {
	was := c.latest
	if c.latest = nil; len(c.all) > 0 {
		c.latest = slices.MaxFunc(c.all, func(a, b *entry) int {
			return cmp.Or(cmp.Compare(a.record.Boot.Generation, b.record.Boot.Generation), cmp.Compare(a.name, b.name))
		})
	}
	for _, e := range [...]*entry{was, c.latest} {
		if e != nil && was != c.latest {
			x.touch(e.ref)
		}
	}
}

// setHolding stores what a lease holds, or with nil removes it.
func (x *index) setHolding(id lease.ID, h *holding) {
	if old := x.holdings[id]; old != nil {
		e := x.touch(old.ref())
		delete(e.holdings, id)
		delete(x.holdings, id)
		e.space.bytes -= old.bytes()
	}
	if h != nil {
		e := x.touch(h.ref())
		e.holdings[id], x.holdings[id] = h, h
		e.space.bytes += h.bytes()
	}
}

// counts reports whether h belongs to the current boot, and that has not ended.
func (e *entry) counts(h *holding) bool {
	return e.record != nil && e.record.Boot.Reason == "" && e.record.Boot.BootID == h.BootID
}

// current yields the holdings that count.
func (e *entry) current(yield func(*holding) bool) {
	for _, h := range e.holdings {
		if e.counts(h) && !yield(h) {
			return
		}
	}
}

// held returns a lease's holding if it is still in etcd, and whether it counts.
func (x *index) held(id lease.ID) (h *holding, counts bool) {
	if h = x.holdings[id]; h == nil || h.lapsed {
		return nil, false
	}
	return h, x.entry(h.ref()).counts(h)
}

// rebuild brings a dirty entry's boot up to date, and drops an empty entry.
func (x *index) rebuild(e *entry) {
	s := e.space
	if e.boot != nil {
		s.states[e.boot.Summary.State]--
	}
	e.boot, e.dirty = nil, false
	var ids []string
	if rec := e.record; rec != nil {
		c := s.endpoints[endpointOf(&rec.Spec)]
		e.boot = derive(e.ref, rec, muster(&rec.Spec, e.current), c != nil && c.latest != e)
		s.states[e.boot.Summary.State]++
		ids = slices.Concat(e.boot.engineIDs, rec.Boot.EngineIDs)
		for _, past := range rec.Past {
			ids = append(ids, past.EngineIDs...)
		}
	}
	s.indexIDs(e, distinct(ids))
	if e.record == nil && e.fence == 0 && len(e.holdings) == 0 {
		if delete(s.entries, e.name); len(s.entries) == 0 {
			delete(x.spaces, e.namespace)
		}
	}
}

func (s *space) indexIDs(e *entry, ids []string) {
	for _, id := range e.ids {
		if hasSorted(ids, id) {
			continue
		}
		if s.engineIDs[id] = slices.DeleteFunc(s.engineIDs[id], func(other *entry) bool { return other == e }); len(s.engineIDs[id]) == 0 {
			delete(s.engineIDs, id)
		}
	}
	for _, id := range ids {
		if !hasSorted(e.ids, id) {
			s.engineIDs[id] = append(s.engineIDs[id], e)
		}
	}
	e.ids = ids
}

// live counts the engines that are not down.
func (s *space) live() (n int) {
	for state, count := range s.states {
		if state != engine.Down {
			n += count
		}
	}
	return n
}
