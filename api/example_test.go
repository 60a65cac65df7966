package api_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry"
)

// A program runs a registry of its own, calls it directly, and serves it to others.
func Example_embedding() {
	must := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	ctx, stop := context.WithCancel(context.Background())
	dir, err := os.MkdirTemp("", "kvregistry")
	must(err)
	defer os.RemoveAll(dir)

	reg, err := registry.Open(ctx, registry.Options{DataDir: dir})
	must(err)
	defer reg.Close()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	server := api.New(reg, api.Options{Authenticate: func(token string) *api.Grant {
		if token != "a-long-random-token" {
			return nil
		}
		return &api.Grant{Name: "routers", Role: api.Router, Namespaces: []string{"default"}}
	}})
	served := make(chan error)
	go func() { served <- server.Serve(ctx, listener) }()

	boot := engine.Registration{
		BootID: uuid.NewString(), Lease: uuid.NewString(),
		Spec: engine.Spec{Role: engine.Prefill, Model: engine.Model{Name: "Qwen/Qwen3-8B"}, Workerless: true},
	}
	must(boot.Normalize(engine.Limits{}))
	_, _, err = reg.Register(ctx, "default", "prefill-0", &boot, registry.Caller{})
	must(err)

	c, err := client.New(client.Options{Servers: []string{"http://" + listener.Addr().String()}, Token: "a-long-random-token"})
	must(err)
	defer c.Close()
	summary, _, err := c.Get(ctx, "prefill-0")
	must(err)
	fmt.Println(summary.Name, "is", summary.State)

	stop()
	must(<-served)
	// Output: prefill-0 is ready
}
