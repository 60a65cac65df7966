package view

import (
	"cmp"
	"slices"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// batchBytes is about the memory of a batch of events, beyond its text.
const batchBytes = 384

// EventLog is one namespace's stored events.
type EventLog struct {
	// Batches are in the order of their commits. An element is never overwritten, so a reader may keep the slice.
	Batches []*store.EventBatch
	Bytes   int64
	// Gaps is replaced as a whole.
	Gaps []engine.EventGap
}

// BatchBytes estimates the memory of a batch.
func BatchBytes(b *store.EventBatch) int64 { return int64(batchBytes + b.Size) }

func (s *EtcdState) addEvents(namespace string, batch *store.EventBatch) {
	log := s.Events[namespace]
	log.Batches, log.Bytes = append(log.Batches, batch), log.Bytes+BatchBytes(batch)
	s.Events[namespace] = log
}

func (s *EtcdState) setLog(namespace string, log EventLog) {
	s.Events[namespace] = log
	if len(log.Batches) == 0 && len(log.Gaps) == 0 {
		delete(s.Events, namespace)
	}
}

func (s *EtcdState) setEventGaps(namespace string, gaps []engine.EventGap) {
	log := s.Events[namespace]
	log.Gaps = gaps
	s.setLog(namespace, log)
}

// dropEvents notes a deleted batch for sweepEvents, which copies a log once for all that one response of the watch deletes.
func (s *EtcdState) dropEvents(at store.Ref) {
	if s.dropped[at.Namespace] == nil {
		s.dropped[at.Namespace] = map[string]bool{}
	}
	s.dropped[at.Namespace][at.Name] = true
}

func (s *EtcdState) sweepEvents() {
	for namespace, ids := range s.dropped {
		log := s.Events[namespace]
		log.Batches = slices.DeleteFunc(slices.Clone(log.Batches), func(b *store.EventBatch) bool {
			if len(ids) == 0 || !ids[b.ID] {
				return false
			}
			delete(ids, b.ID)
			log.Bytes -= BatchBytes(b)
			return true
		})
		s.setLog(namespace, log)
	}
	clear(s.dropped)
}

// sortEvents is for a listing, which comes in the order of keys.
func (s *EtcdState) sortEvents() {
	for _, log := range s.Events {
		slices.SortFunc(log.Batches, func(a, b *store.EventBatch) int { return cmp.Compare(a.Revision, b.Revision) })
	}
}
