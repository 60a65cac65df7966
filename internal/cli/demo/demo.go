// Package demo shows a restart on a real registry, with stand-in engines that are
// real processes.
package demo

import (
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/kvregistry/kvregistry/client"
)

// Options configure Run.
type Options struct {
	// Binary is the kvregistry that the server and the engines run.
	Binary string
	Listen string
	// Keep leaves a changing fleet running after the scenario, until ctx ends.
	Keep bool
	Out  io.Writer
}

type runner struct {
	Options
	url     string
	client  *client.Client
	engines map[string]*process
}

// Run plays the scenario, and leaves no process and no file behind.
func Run(ctx context.Context, o Options) error {
	dir, err := os.MkdirTemp("", "kvregistry-demo-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	server, err := start(o.Binary, nil, "serve", "--listen", o.Listen, "--data-dir", dir, "--settle", "0s")
	if err != nil {
		return err
	}
	defer server.stop()

	s := &runner{Options: o, engines: map[string]*process{}}
	bounded, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	s.url, err = server.url(bounded)
	if err != nil {
		return err
	}
	s.client, err = client.New(client.Options{Servers: []string{s.url}, Namespace: "default"})
	if err != nil {
		return err
	}
	defer s.client.Close()
	defer func() {
		for _, p := range s.engines {
			p.kill()
		}
	}()

	s.printLine("A real registry on its embedded etcd is at %s (pid %d).", s.url, server.pid())
	if err := s.runScenario(bounded); err != nil || !o.Keep {
		return err
	}
	return s.runFleet(ctx, server)
}

func (s *runner) printLine(format string, args ...any) { fmt.Fprintf(s.Out, format+"\n", args...) }

// boot kills the engine's process, if it has one, and starts a new boot.
func (s *runner) boot(e standIn) (*process, error) {
	s.kill(e.name)
	file, err := json.Marshal(e.boot())
	if err != nil {
		return nil, err
	}
	p, err := start(s.Binary, file, "register", "--server", s.url, "-f", "-")
	if err == nil {
		s.engines[e.name] = p
	}
	return p, err
}

func (s *runner) kill(name string) {
	if p := s.engines[name]; p != nil {
		p.kill()
	}
}
