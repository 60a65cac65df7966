package api

import (
	"net"
	"net/http"
	"sync"
)

// httpBuffer is net/http's. It writes a longer reply in two system calls: one
// full buffer, and the rest. Joining them saves a fifth of a lookup's time.
const httpBuffer = 4096

var heldBuffers = sync.Pool{New: func() any { return new([httpBuffer]byte) }}

// joiningListener gives connections on which a plain HTTP reply takes one system call.
type joiningListener struct{ *net.TCPListener }

func (l joiningListener) Accept() (net.Conn, error) {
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

// joinWrites is for a handler that is about to write a body of the given size.
// As that is over one buffer, a second write is sure to follow the first.
func joinWrites(r *http.Request, size int) {
	if c := connectionOf(r); c != nil && size > httpBuffer && r.Method != http.MethodHead {
		if conn, ok := c.Conn.(*joiningConn); ok {
			conn.holdNext = true
		}
	}
}
