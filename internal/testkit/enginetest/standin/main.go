// Command standin runs the stand-in engine until SIGTERM, for the suites that start programs. Its argument is
// enginetest.Options as JSON. Under the name vllm or python3, it takes the command line of vLLM or SGLang.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

func main() {
	if err := run(filepath.Base(os.Args[0]), os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(name string, args []string) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	var o enginetest.Options
	switch name {
	case "vllm":
		o, err = readVLLM(args)
	case "python3":
		o, err = readSGLang(args)
	default:
		err = json.Unmarshal([]byte(args[0]), &o)
	}
	if err != nil {
		return err
	}
	if o.Port == 0 { // Only an engine's first node serves.
		<-ctx.Done()
		return nil
	}
	e, err := enginetest.Listen(o)
	if err != nil {
		return err
	}
	// The log outlasts the process, and so has a line for each wrong request.
	for logged, running := 0, true; running; {
		running = retry.Sleep(ctx, 100*time.Millisecond)
		if !running {
			e.Stop()
		}
		for ; logged < e.Wrong(); logged++ {
			fmt.Println("a wrong pair")
		}
	}
	return nil
}
