// This program is compiled inside a release's module, and run against today's server.
package main

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

func check(ok bool, details ...any) {
	if !ok {
		log.Panicln(details...)
	}
}

// await has no limit of its own, as the test has one.
func await(what string, condition func() bool) {
	fmt.Println("waiting for", what)
	for !condition() {
		time.Sleep(10 * time.Millisecond)
	}
}

func main() {
	ctx := context.Background()
	c, err := client.New(client.Options{})
	check(err == nil, err)
	register := func(name string, role engine.Role, address engine.Address) *client.Registration {
		reg, err := c.Register(ctx, name, engine.Registration{
			TTLSeconds: 5,
			Spec:       engine.Spec{Role: role, Connector: engine.NIXL, Endpoint: "http://" + name + ".example", Model: engine.Model{Name: "m"}},
			Workers: []engine.Worker{{
				Host: "192.0.2.10", Ports: map[string]int{"side_channel": 5600}, KVBaseAddrs: []engine.Address{address}, Payload: []byte(name),
			}},
		})
		check(err == nil, err)
		return reg
	}
	drops := make(chan client.Drop, 8)
	table, peers := c.NewTable(client.TableOptions{}), c.NewPeerCache(client.PeerCacheOptions{OnDrop: func(d client.Drop) { drops <- d }})
	awaitEngine := func(reg *client.Registration, state engine.State) {
		await("p to be "+string(state), func() bool {
			s, _ := table.Get("p")
			return s.BootID == reg.BootID() && s.State == state
		})
	}
	handshake := func(want engine.Address) {
		peer, err := peers.Handshake(ctx, client.HandshakeQuery{Producer: "p", Consumer: "d"})
		check(err == nil && peer.Workers[0].KVBaseAddrs[0] == want, peer, err)
		peer.Release()
	}

	register("d", engine.Decode, 0x1000)
	first := register("p", engine.Prefill, 1<<64-1)
	awaitEngine(first, engine.Ready)
	lookup, _, err := c.Lookup(ctx, client.LookupQuery{Name: "p"})
	check(err == nil && string(lookup.Workers[0].Payload) == "p", lookup, err)
	transfer, _, err := c.Transfer(ctx, "p", "d", plan.TransferOptions{})
	check(err == nil && transfer.Consumer.Endpoint == "http://d.example", transfer, err)
	handshake(1<<64 - 1)

	second := register("p", engine.Prefill, 0x2000)
	drop := <-drops
	check(drop.Reason == engine.ReasonSuperseded && drop.Engine.BootID == first.BootID(), drop)
	handshake(0x2000)
	awaitEngine(second, engine.Ready)
	<-first.Done()
	check(engine.CodeOf(first.Err()) == engine.CodeSuperseded, first.Err())

	await("the server to stop", func() bool { return !table.Status().Connected })
	handshake(0x2000)
	await("the server to return", func() bool { return table.Status().Connected })
	err = second.SetReady(ctx, false)
	check(err == nil, err)
	awaitEngine(second, engine.Unready)
	err = second.Close(ctx)
	check(err == nil, err)
	drop = <-drops
	check(drop.Reason == engine.ReasonStopped && drop.Engine.BootID == second.BootID(), drop)
}
