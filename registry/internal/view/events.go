package view

import (
	"cmp"
	"slices"

	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// batchBytes is about the memory of a batch of events, beyond its text.
const batchBytes = 384

// EventLog is one namespace's stored events.
type EventLog struct {
	// Batches are in the order of their commits. An element is never overwritten, so a reader may keep the slice.
	Batches []*store.EventBatch
	Bytes   int64
}

// BatchBytes estimates the memory of a batch.
func BatchBytes(b *store.EventBatch) int64 { return int64(batchBytes + b.Size) }

func (s *EtcdState) addEvents(namespace string, batch *store.EventBatch) {
	log := s.Events[namespace]
	log.Batches, log.Bytes = append(log.Batches, batch), log.Bytes+BatchBytes(batch)
	s.Events[namespace] = log
}

func (s *EtcdState) dropEvents(at store.Ref) {
	log := s.Events[at.Namespace]
	i := slices.IndexFunc(log.Batches, func(b *store.EventBatch) bool { return b.ID == at.Name })
	if i < 0 {
		return
	}
	log.Bytes -= BatchBytes(log.Batches[i])
	// The oldest goes first, unless somebody else deletes keys. Dropped batches would stay in memory
	// for as long as their array does, so it is copied now and then.
	if i > 0 || len(log.Batches)%256 == 0 {
		log.Batches = slices.Concat(log.Batches[:i], log.Batches[i+1:])
	} else {
		log.Batches = log.Batches[1:]
	}
	s.Events[at.Namespace] = log
	if len(log.Batches) == 0 {
		delete(s.Events, at.Namespace)
	}
}

// sortEvents is for a listing, which comes in the order of keys.
func (s *EtcdState) sortEvents() {
	for _, log := range s.Events {
		slices.SortFunc(log.Batches, func(a, b *store.EventBatch) int { return cmp.Compare(a.Revision, b.Revision) })
	}
}
