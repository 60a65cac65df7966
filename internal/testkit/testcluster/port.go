package testcluster

import (
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
)

// Port is a loopback address that stays free while its process is down.
type Port struct {
	Addr  string
	claim net.PacketConn
}

// ReservePort picks a port below the range that the kernel hands out, and keeps
// other callers, in any process, off it by holding the UDP port of that number.
func ReservePort() (*Port, error) {
	const low, high = 20000, 32000
	for range 1000 {
		addr := "127.0.0.1:" + strconv.Itoa(low+rand.N(high-low))
		claim, err := net.ListenPacket("udp", addr)
		if err != nil {
			continue
		}
		if l, err := net.Listen("tcp", addr); err == nil && l.Close() == nil {
			return &Port{Addr: addr, claim: claim}, nil
		}
		_ = claim.Close()
	}
	return nil, errors.New("found no free port on loopback")
}

// Close gives the port back.
func (p *Port) Close() { _ = p.claim.Close() }
