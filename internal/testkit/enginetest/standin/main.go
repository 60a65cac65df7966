// Command standin runs the stand-in engine until SIGTERM, for the suites in Python. Its argument is enginetest.Options as JSON.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

func main() {
	if err := run(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(options string) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	var o enginetest.Options
	if err := json.Unmarshal([]byte(options), &o); err != nil {
		return err
	}
	e, err := enginetest.Listen(o)
	if err != nil {
		return err
	}
	<-ctx.Done()
	e.Stop()
	return nil
}
