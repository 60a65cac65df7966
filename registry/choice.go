package registry

import (
	"cmp"
	"hash/crc32"
	"maps"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// chosenBytes is about the memory of one chosen name, in the watcher and in the index.
const chosenBytes = 256

// choice is the engines that one watcher follows. The watcher's lock guards it.
type choice struct {
	engine.Choice
	filter *Filter
	// named are followed until the watcher ends. Each has the last change that the watcher already knows of it.
	named map[string]uint64
	// live has the engines that count towards Others, named or not, and whether they are of Near's model.
	live  map[string]bool
	count map[bool]int
	model string
}

func newChoice(c engine.Choice, f *Filter) *choice {
	chosen := &choice{Choice: c, filter: f, named: make(map[string]uint64, len(c.Engines))}
	for _, name := range c.Engines {
		chosen.named[name] = 0
	}
	chosen.Engines = nil
	return chosen
}

// snapshotNames returns the engines that a snapshot needs, or nil for all.
func (c *choice) snapshotNames() []string {
	if c == nil || c.Others > 0 {
		return nil
	}
	return slices.AppendSeq([]string{}, maps.Keys(c.named))
}

// pick starts afresh from a snapshot's engines, and returns those that are followed.
func (c *choice) pick(boots []*view.Boot) (picked []*view.Boot) {
	if c.Others == 0 {
		return boots
	}
	type candidate struct {
		boot  *view.Boot
		order uint64
	}
	// The named come first, and second those that the watcher had before.
	const first, second = 0, 1
	var candidates []candidate
	seed := crc32.ChecksumIEEE([]byte(c.Near))
	for _, b := range boots {
		s := &b.Summary
		if s.Name == c.Near {
			c.model = s.Model.Name
		}
		_, named := c.named[s.Name]
		switch _, had := c.live[s.Name]; {
		case named:
			candidates = append(candidates, candidate{b, first})
		case had:
			candidates = append(candidates, candidate{b, second})
		case s.State != engine.Down && c.filter.fitsSpec(&s.Spec):
			const mixer = 0x9e3779b97f4a7c15 // A checksum alone would order the names alike for every seed.
			candidates = append(candidates, candidate{b, max(uint64(seed^crc32.ChecksumIEEE([]byte(s.Name)))*mixer, second+1)})
		}
	}
	slices.SortFunc(candidates, func(a, b candidate) int { return cmp.Compare(a.order, b.order) })
	c.live, c.count = map[string]bool{}, map[bool]int{}
	for _, next := range candidates {
		if s := &next.boot.Summary; c.follows(s) || next.order == second && s.State == engine.Down {
			picked = append(picked, next.boot)
		}
	}
	return picked
}

// wants reports whether the watcher gets an event about an engine, which is part of the given change.
func (c *choice) wants(s *engine.Summary, seq uint64) bool {
	known, named := c.named[s.Name]
	if c.Others == 0 || seq <= known {
		return named && seq > known
	}
	return c.follows(s)
}

// follows keeps the count of Others, given the latest news of an engine.
func (c *choice) follows(s *engine.Summary) bool {
	if s.Name == c.Near {
		c.model = s.Model.Name
	}
	_, named := c.named[s.Name]
	alike, had := c.live[s.Name]
	switch {
	case had && s.State == engine.Down:
		c.count[alike]--
		delete(c.live, s.Name)
	case had || s.State == engine.Down || !c.filter.fitsSpec(&s.Spec):
	case named || c.count[s.Model.Name == c.model] < c.Others:
		c.count[s.Model.Name == c.model]++
		c.live[s.Name] = s.Model.Name == c.model
		return true
	}
	return named || had
}
