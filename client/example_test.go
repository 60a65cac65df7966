package client_test

import (
	"context"
	"fmt"
	"log"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

// startEngine registers a one-worker engine, as the example of Register does.
func startEngine(c *client.Client, name string, role engine.Role, address engine.Address) *client.Registration {
	reg, err := c.Register(context.Background(), name, engine.Registration{
		Spec: engine.Spec{Role: role, Endpoint: "http://" + name + ":8000", Model: engine.Model{Name: "qwen3-8b"}},
		Workers: []engine.Worker{
			{Host: name, Ports: map[string]int{"side_channel": 5600}, KVBaseAddrs: []engine.Address{address}},
		},
	})
	if err != nil {
		log.Fatal(err)
	}
	return reg
}

func ExampleClient_Register() {
	ctx := context.Background()
	c, err := client.New(client.Options{Namespace: "engines"}) // The server is KVREGISTRY_SERVER.
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()

	reg, err := c.Register(ctx, "prefill-0", engine.Registration{
		Ready: new(false),
		Spec: engine.Spec{
			Role: engine.Prefill, Connector: engine.NIXL, Endpoint: "http://192.0.2.10:8100",
			Model: engine.Model{Name: "qwen3-8b"},
		},
		Workers: []engine.Worker{{
			Host: "192.0.2.10", Ports: map[string]int{"side_channel": 5600},
			KVBaseAddrs: []engine.Address{0x7f3a00000000},
		}},
	})
	if err != nil {
		log.Fatal(err)
	}
	defer reg.Close(ctx)
	fmt.Println(reg.Status().Engine.State)

	if err := reg.SetReady(ctx, true); err != nil { // Once it has warmed up.
		log.Fatal(err)
	}
	fmt.Println(reg.Status().Engine.State)
	// Output:
	// unready
	// ready
}

func ExampleTable() {
	ctx := context.Background()
	c, err := client.New(client.Options{Namespace: "routers"})
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	defer startEngine(c, "prefill-0", engine.Prefill, 0x7f3a00000000).Close(ctx)
	defer startEngine(c, "decode-0", engine.Decode, 0x7f4b00000000).Close(ctx)

	table := c.NewTable(client.TableOptions{Filter: client.Filter{Model: "qwen3-8b"}})
	defer table.Close()
	if err := table.Wait(ctx); err != nil {
		log.Fatal(err)
	}

	// For each request, and without the network:
	decoders, err := table.PairsWith("prefill-0")
	if err != nil || len(decoders) == 0 {
		log.Fatal("no decoder: ", err)
	}
	transfer, err := table.Transfer("prefill-0", decoders[0].Name, plan.TransferOptions{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(transfer.Producer.Endpoint, "->", transfer.Consumer.Endpoint)
	// Output: http://prefill-0:8000 -> http://decode-0:8000
}

func ExamplePeerCache() {
	ctx := context.Background()
	c, err := client.New(client.Options{Namespace: "connectors"})
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	defer startEngine(c, "decode-0", engine.Decode, 0x7f4b00000000).Close(ctx)
	defer startEngine(c, "prefill-0", engine.Prefill, 0x7f3a00000000).Close(ctx)

	drops := make(chan client.Drop, 1)
	peers := c.NewPeerCache(client.PeerCacheOptions{OnDrop: func(d client.Drop) { drops <- d }})
	defer peers.Close()

	peer, err := peers.Handshake(ctx, client.HandshakeQuery{Producer: "prefill-0", Consumer: "decode-0", TP: 0})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(peer.Workers[0].Action, "from", peer.Workers[0].KVBaseAddrs[0])
	peer.Release() // When the transfer is over.

	// The prefill restarts, and the connector is told what to forget.
	defer startEngine(c, "prefill-0", engine.Prefill, 0x7f9900000000).Close(ctx)
	drop := <-drops
	fmt.Println("forget", drop.Workers[0].KVBaseAddrs[0], "as", drop.Reason)
	// Output:
	// transfer from 0x7f3a00000000
	// forget 0x7f3a00000000 as superseded
}
