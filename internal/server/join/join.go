// Package join lets a plain HTTP reply take one system call, where net/http makes two.
package join

import (
	"net"
	"sync"
)

// httpBuffer is net/http's. It writes a longer reply in two system calls: one
// full buffer, and the rest. If that size
// changes, nothing is joined, and nothing breaks. docs/performance.md says what joining saves.
const httpBuffer = 4096

var heldBuffers = sync.Pool{New: func() any { return new([httpBuffer]byte) }}

// Listener gives connections on which Next works.
type Listener struct{ *net.TCPListener }

// Accept returns the next connection.
func (l Listener) Accept() (net.Conn, error) {
	conn, err := l.AcceptTCP()
	if err != nil {
		return nil, err
	}
	return &joiningConn{TCPConn: conn}, nil
}

// joiningConn is written by one handler at a time.
type joiningConn struct {
	*net.TCPConn
	holdNext bool
	held     *[httpBuffer]byte
}

func (c *joiningConn) Write(p []byte) (int, error) {
	hold := c.holdNext && len(p) == httpBuffer
	c.holdNext = false
	if hold {
		c.held = heldBuffers.Get().(*[httpBuffer]byte)
		return copy(c.held[:], p), nil
	}
	if c.held == nil {
		return c.TCPConn.Write(p)
	}
	n, err := (&net.Buffers{c.held[:], p}).WriteTo(c.TCPConn)
	heldBuffers.Put(c.held)
	c.held = nil
	return max(int(n)-httpBuffer, 0), err
}

// Next is for a handler that is about to write a body of the given size.
// If that is over one buffer, a second write is sure to follow the first.
func Next(conn net.Conn, size int) {
	if c, ok := conn.(*joiningConn); ok && size > httpBuffer {
		c.holdNext = true
	}
}
