package api

import (
	"bytes"

	"github.com/kvregistry/kvregistry/internal/admission"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry"
)

// Costs are upper bounds, taken from the view before the handler runs. Once a reply is built, its own size counts instead.
const (
	// largeReply is the size from which a reply takes long to build, or to send.
	largeReply = 256 << 10
	// itemBytes bounds one small item of a reply, such as a link or a rank, built and encoded.
	itemBytes = 640
	// eventBytes bounds one event in a reply, unless its engine is very wide.
	eventBytes = 2 << 10
	// replyCopies bounds the memory of building a reply by its size: the values, and a buffer that doubles.
	replyCopies = 4
	// selectionBytes is the memory of picking one engine from the view, which is a few pointers.
	selectionBytes = 32
	// slotBytes is how much of a write takes one slot.
	slotBytes = 64 << 10
)

// built is the cost of a reply that is built whole before it is sent.
func built(size int) admission.Cost {
	if size > largeReply {
		return admission.Cost{Bytes: size, Pool: admission.Cores}
	}
	return admission.Cost{Bytes: size}
}

// writeCost leaves out the memory, which was claimed as the body arrived. Each boot is a flow of its own, so that a new one
// does not wait behind the processes of the one that it replaces. The text around the boot id tells them apart well enough.
func writeCost(c *call) admission.Cost {
	const aroundUUID = 40
	_, boot, _ := bytes.Cut(c.body, []byte(`"boot_id"`))
	return admission.Cost{Pool: admission.Writes, Slots: 1 + len(c.body)/slotBytes, Flow: c.name + string(boot[:min(len(boot), aroundUUID)])}
}

// streamCost is that of picking from all engines, and writing them out a batch at a time.
func (s *Server) streamCost(c *call) admission.Cost {
	size := s.registry.Size(c.namespace)
	return admission.Cost{Bytes: size.Engines*selectionBytes + size.Cordons*itemBytes + min(size.ViewBytes, 2*batchBytes)}
}

func (s *Server) listCost(c *call) admission.Cost {
	if filter := c.query.filter(); filter.Indexed() {
		return admission.Cost{}
	}
	return s.streamCost(c)
}

// namespaceCost is that of a reply with something about every engine or cordon, which takes no more than the view does.
func (s *Server) namespaceCost(c *call) admission.Cost {
	size := s.registry.Size(c.namespace)
	return built(size.ViewBytes + size.Cordons*itemBytes)
}

func (s *Server) feedsCost(c *call) admission.Cost {
	return built(s.registry.Size(c.namespace).FeedBytes)
}

func (s *Server) findingsCost(c *call) admission.Cost {
	size := s.registry.Size(c.namespace)
	return built(size.ViewBytes + size.FeedBytes)
}

// searchCost is that of going through every engine for a bounded number of matches.
func (s *Server) searchCost(c *call) admission.Cost {
	return built(largeReply/2 + s.registry.Size(c.namespace).Engines*selectionBytes)
}

// engineCost is that of a reply with something about each rank or boot of one engine. It takes no core, as it may wait for etcd.
func (s *Server) engineCost(c *call) admission.Cost {
	engines, _, err := s.registry.Get(c.namespace, registry.Cached, c.name)
	if err != nil {
		return admission.Cost{}
	}
	return admission.Cost{Bytes: engines[0].Summary().Parallel.Size()*itemBytes + replyCopies*engines[0].StoredSize()}
}

func (s *Server) planCost(c *call) admission.Cost {
	pair, _, err := s.registry.Get(c.namespace, registry.Cached, c.query.text("producer"), c.query.text("consumer"))
	if err != nil {
		return admission.Cost{}
	}
	return built(plan.MostLinks(&pair[0].Summary().Spec, &pair[1].Summary().Spec) * itemBytes)
}

func eventsCost(c *call) admission.Cost {
	return built(c.query.limit(registry.MaxEventPage) * eventBytes)
}
