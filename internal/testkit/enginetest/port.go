package enginetest

import (
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
	"testing"
)

var handedOut sync.Map

// FreePort returns a port that stays free between the lives of whatever uses it:
// it is below the range that the kernel gives to connections and to port 0.
func FreePort(t testing.TB) int {
	t.Helper()
	for range 100 {
		port := 10000 + rand.IntN(20000)
		if _, taken := handedOut.LoadOrStore(port, true); taken {
			continue
		}
		if l, err := net.Listen("tcp", Address(port)); err == nil {
			_ = l.Close()
			return port
		}
	}
	t.Fatal("found no free port")
	return 0
}

// Address is a loopback port as host:port.
func Address(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }
