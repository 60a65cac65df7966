package testkit

import (
	"bytes"
	"net"
	"regexp"
	"sync"
	"sync/atomic"
	"time"
)

// raftSender finds the header in which an etcd member names itself to a peer.
var raftSender = regexp.MustCompile(`(?i)X-PeerURLs: (\S+)`)

// Proxy is a TCP link that can fail.
type Proxy struct {
	Addr string

	target   string
	port     *Port
	listener net.Listener
	running  sync.WaitGroup
	bytes    atomic.Int64

	mu      sync.Mutex
	changed *sync.Cond
	flows   map[*flow]struct{}
	cut     bool
	silent  bool
	delay   time.Duration
	// allowance, while positive, counts down the bytes to the target before the silence.
	allowance int
	// silenced are the peer URLs of the etcd members whose connections pass nothing.
	silenced map[string]bool
}

type flow struct {
	client, server net.Conn
	sender         string
	closed         bool
}

// NewProxy forwards a new loopback port to target.
func NewProxy(target string) (*Proxy, error) {
	port, err := ReservePort()
	if err != nil {
		return nil, err
	}
	p := &Proxy{Addr: port.Addr, target: target, port: port, flows: map[*flow]struct{}{}, silenced: map[string]bool{}}
	p.changed = sync.NewCond(&p.mu)
	p.listener, err = net.Listen("tcp", p.Addr)
	if err != nil {
		port.Close()
		return nil, err
	}
	p.running.Go(func() {
		for {
			client, err := p.listener.Accept()
			if err != nil {
				return
			}
			p.running.Go(func() { p.serve(client) })
		}
	})
	return p, nil
}

// Cut closes every connection, and each new one, until Heal.
func (p *Proxy) Cut() {
	p.change(func() { p.cut = true })
	p.CloseClientConnections()
}

// CloseClientConnections closes the connections that are open now.
func (p *Proxy) CloseClientConnections() {
	p.change(func() {
		for f := range p.flows {
			f.close()
		}
	})
}

// BlackHole passes nothing and closes nothing. As with TCP over a dead link,
// what was sent meanwhile arrives after Heal.
func (p *Proxy) BlackHole() { p.change(func() { p.silent = true }) }

// BlackHoleAfter is BlackHole once so many more bytes have gone to the target.
func (p *Proxy) BlackHoleAfter(bytes int) { p.change(func() { p.allowance = bytes }) }

// BlackHolePeer is BlackHole for the connections of one etcd member.
func (p *Proxy) BlackHolePeer(peerURL string) { p.change(func() { p.silenced[peerURL] = true }) }

// Slow adds latency to all that the target sends, until Heal.
func (p *Proxy) Slow(delay time.Duration) { p.change(func() { p.delay = delay }) }

// Heal ends every fault.
func (p *Proxy) Heal() {
	p.change(func() {
		p.cut, p.silent, p.delay, p.allowance = false, false, 0, 0
		clear(p.silenced)
	})
}

// Connected reports whether a connection is open.
func (p *Proxy) Connected() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.flows) > 0 && !p.cut
}

// Close ends the proxy and its connections.
func (p *Proxy) Close() {
	_ = p.listener.Close()
	p.Cut()
	p.running.Wait()
	p.port.Close()
}

func (p *Proxy) change(do func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	do()
	p.changed.Broadcast()
}

func (p *Proxy) serve(client net.Conn) {
	server, err := net.Dial("tcp", p.target)
	if err != nil {
		_ = client.Close()
		return
	}
	f := &flow{client: client, server: server}
	p.change(func() {
		p.flows[f] = struct{}{}
		if p.cut {
			f.close()
		}
	})
	p.running.Go(func() { p.pump(f, server, client) })
	p.pump(f, client, server)
}

// Bytes counts what has come from both sides.
func (p *Proxy) Bytes() int64 { return p.bytes.Load() }

// piece is the result of one read.
type piece struct {
	data []byte
	at   time.Time
}

// read runs ahead of the writes, so that the delays of pieces overlap, as on a long link.
func (p *Proxy) read(from net.Conn, pieces chan<- piece) {
	defer close(pieces)
	for buf := make([]byte, 32<<10); ; {
		n, err := from.Read(buf)
		p.bytes.Add(int64(n))
		pieces <- piece{bytes.Clone(buf[:n]), time.Now()}
		if err != nil {
			return
		}
	}
}

func (p *Proxy) pump(f *flow, from, to net.Conn) {
	pieces := make(chan piece, 256)
	go p.read(from, pieces)
	defer func() {
		p.change(func() {
			f.close()
			delete(p.flows, f)
		})
		for range pieces { // The reader ends once its connection is closed.
		}
	}()
	for piece := range pieces {
		buf, n := piece.data, len(piece.data)
		p.mu.Lock()
		if f.sender == "" && bytes.Contains(buf[:min(n, 32)], []byte(" /raft")) {
			if match := raftSender.FindSubmatch(buf); match != nil {
				f.sender = string(match[1])
			}
		}
		if from == f.client && p.allowance > 0 {
			p.allowance -= n
			p.silent = p.silent || p.allowance <= 0
		}
		for !f.closed && (p.silent || p.silenced[f.sender]) {
			p.changed.Wait()
		}
		delay := p.delay
		p.mu.Unlock()
		if from == f.server {
			time.Sleep(time.Until(piece.at.Add(delay)))
		}
		if _, err := to.Write(buf); err != nil {
			return
		}
	}
}

func (f *flow) close() {
	f.closed = true
	_ = f.client.Close()
	_ = f.server.Close()
}
