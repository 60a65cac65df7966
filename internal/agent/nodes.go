package agent

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
)

// nodeTimeout allows for one lost SYN.
const nodeTimeout = 1200 * time.Millisecond

// nodes is what this agent knows of an engine that may span nodes. It stays empty for any other.
type nodes struct {
	// own is the last summary of the engine's name, and current says that the watch is up to date.
	own     *engine.Summary
	current bool
	// port is where this node's agent lets node 0 reach it.
	port int
	// lost are the boot's nodes without a lease, and silent the ranks of those that did not answer the last dial.
	lost    []engine.Node
	silent  []int
	dialing bool
	dialDue time.Time
}

// of returns the summary if it is of the boot.
func (n *nodes) of(bootID string) *engine.Summary {
	if n.own == nil || n.own.BootID != bootID {
		return nil
	}
	return n.own
}

// lacksRanks reports whether the boot has its spec and all its nodes, and still waits for ranks.
func (n *nodes) lacksRanks(bootID string) bool {
	own := n.of(bootID)
	return own != nil && n.current && own.State == engine.Incomplete && !own.Provisional && !own.Workerless && len(own.LostNodes()) == 0
}

// unreachable names the nodes that have neither a lease nor an answer. A lapse alone may be the registry's fault.
func (n *nodes) unreachable() (names []string) {
	for _, node := range n.lost {
		if slices.Contains(n.silent, node.Rank) {
			names = append(names, node.Name)
		}
	}
	return names
}

// followNodes reads the node's watch. Node 0 also dials the nodes that have lost their lease.
func (a *agent) followNodes(ctx context.Context) {
	n := &a.nodes
	n.own, n.current = a.socket.Followed()
	n.lost = nil
	if own := n.of(a.servers[0].boot.id); own != nil && a.NodeRank == 0 {
		n.lost = slices.DeleteFunc(slices.Clone(own.Nodes), func(node engine.Node) bool { return !node.Lost || node.Rank == 0 })
	}
	if len(n.lost) == 0 {
		n.silent = nil
		return
	}
	if n.dialing || time.Now().Before(n.dialDue) {
		return
	}
	n.dialing = true
	lost := n.lost
	a.task(ctx, func() func() {
		silent := a.silentNodes(ctx, lost)
		return func() { n.silent, n.dialing, n.dialDue = silent, false, time.Now().Add(a.Interval) }
	})
}

// silentNodes returns the ranks of the nodes that answer at none of their addresses.
func (c *Config) silentNodes(ctx context.Context, lost []engine.Node) (ranks []int) {
	answered := make([]atomic.Bool, len(lost))
	var dialing sync.WaitGroup
	for i, node := range lost {
		for _, host := range c.addressesOf(&node) {
			dialing.Go(func() {
				// A sidecar has no port, since its engine outlives it. A refusal then shows that the machine is there.
				err := dial(ctx, net.JoinHostPort(host, strconv.Itoa(max(node.Port, 1))), nodeTimeout)
				if err == nil || node.Port == 0 && errors.Is(err, syscall.ECONNREFUSED) {
					answered[i].Store(true)
				}
			})
		}
	}
	dialing.Wait()
	for i, node := range lost {
		if !answered[i].Load() {
			ranks = append(ranks, node.Rank)
		}
	}
	return ranks
}

// addressesOf leaves out the addresses that this machine has too, such as a container bridge's. If none is left, the node is this machine.
func (c *Config) addressesOf(node *engine.Node) []string {
	others := slices.DeleteFunc(slices.Clone(node.Addresses), func(host string) bool {
		_, own := c.machine.Find(host)
		return own
	})
	if len(others) == 0 {
		return []string{"127.0.0.1"}
	}
	return others
}

// answerNodeZero accepts connections and closes them, for as long as this node's engine runs.
func (a *agent) answerNodeZero() (stop func(), err error) {
	listener, err := net.Listen("tcp", ":0")
	if err != nil {
		return nil, fmt.Errorf("listening for node 0: %w", err)
	}
	a.nodes.port = listener.Addr().(*net.TCPAddr).Port
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			_ = conn.Close()
		}
	}()
	return func() { _ = listener.Close() }, nil
}

// siblingOf returns a new boot id for the engine that was started under first. Its end is a
// checksum, by which the other nodes tell it from the id of another start under the same name.
func siblingOf(first string) string { return withChecksum(first, uuid.New()).String() }

func isSibling(first, id string) bool {
	parsed, err := uuid.Parse(id)
	return err == nil && withChecksum(first, parsed) == parsed
}

func withChecksum(first string, id uuid.UUID) uuid.UUID {
	const random = 9 // These bytes hold the version and the variant too.
	sum := sha256.Sum256(append([]byte(first), id[:random]...))
	copy(id[random:], sum[:])
	return id
}
