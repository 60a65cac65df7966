package testkit

import (
	"errors"
	"math/rand/v2"
	"net"
	"strconv"
	"syscall"
	"testing"
)

// Port is a loopback address that stays reserved while its process is down.
type Port struct {
	Number int
	Addr   string
	claim  net.PacketConn
}

// ReservePort picks a port below the range that the kernel hands out, and keeps
// other callers, in any process, off it by holding the UDP port of that number.
func ReservePort() (*Port, error) {
	const low, high = 20000, 32000
	for range 1000 {
		number := low + rand.N(high-low)
		addr := Address(number)
		claim, err := net.ListenPacket("udp", addr)
		if err != nil {
			continue
		}
		if canBind(number) {
			return &Port{Number: number, Addr: addr, claim: claim}, nil
		}
		_ = claim.Close()
	}
	return nil, errors.New("found no free port on loopback")
}

// canBind tries the TCP port without listening on it. A child that is being
// forked holds a copy of every socket until its exec, and a copy of a listener
// would keep the port from the caller.
func canBind(port int) bool {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
	if err != nil {
		return false
	}
	defer syscall.Close(fd)
	return syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1) == nil &&
		syscall.Bind(fd, &syscall.SockaddrInet4{Port: port, Addr: [4]byte{127, 0, 0, 1}}) == nil
}

// Close gives the port back.
func (p *Port) Close() { _ = p.claim.Close() }

// FreePort reserves a port until the test ends.
func FreePort(t testing.TB) int {
	t.Helper()
	p, err := ReservePort()
	Check(t, err)
	t.Cleanup(p.Close)
	return p.Number
}

// FreeAddress is FreePort as host:port.
func FreeAddress(t testing.TB) string { return Address(FreePort(t)) }

// Address is a loopback port as host:port.
func Address(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }
