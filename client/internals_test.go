package client

import "time"

// SetSilence shortens how long a watch may say nothing.
func (c *Client) SetSilence(d time.Duration) { c.silence = d }

// Waiting counts the lookups that wait for a batch.
func (p *PeerCache) Waiting() int {
	p.batcher.mu.Lock()
	defer p.batcher.mu.Unlock()
	return len(p.batcher.waiting)
}
