package view

import "github.com/kvregistry/kvregistry/registry/internal/store"

// The view's memory is estimated from above. Text counts three times: decoded,
// in the encoded summary, and in an index. A test holds the estimates to the heap.
const (
	textCopies  = 3
	entryBytes  = 10 << 10
	leaseBytes  = 512
	workerBytes = 512
	portBytes   = 64
	hostBytes   = 192
)

// RecordBytes estimates the memory of a name whose record has the given size as JSON.
func RecordBytes(size int64) int64 { return entryBytes + textCopies*size }

// LeaseBytes estimates the memory of a lease. It leaves out the lease's notes,
// which are bounded, so that a change of health is never refused for its size.
func LeaseBytes(l *store.LeaseRecord) int64 {
	n := leaseBytes
	if l.Node != nil {
		for _, host := range l.Node.Hosts() {
			n += hostBytes + textCopies*len(host)
		}
		for _, at := range l.Node.SideChannels {
			n += hostBytes + textCopies*len(at.Host)
		}
	}
	for i := range l.Workers {
		w := &l.Workers[i]
		n += workerBytes + textCopies*(len(w.Host)+len(w.EngineID))
		for name := range w.Ports {
			n += portBytes + textCopies*len(name)
		}
	}
	return int64(n)
}

func (s *EtcdState) addViewBytes(n *Namespace, bytes int64) {
	n.ViewBytes += bytes
	s.ViewBytes += bytes
}
