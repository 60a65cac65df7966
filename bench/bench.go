package main

import (
	"context"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/internal/token"
)

// patience bounds every wait for something that should take seconds.
const patience = 2 * time.Minute

// bench is one run: what its measures share, and what they have found.
type bench struct {
	options
	progress       *progress
	dir            string
	tokens, secret string
	// scratch and cleanups belong to the measure that is running.
	scratch  string
	cleanups []func()

	began             time.Time
	load, etcdVersion string
	rows              []row
	bars              []bar
	small, big        *fleet
}

func newBench(o options) (*bench, error) {
	dir, err := os.MkdirTemp("", "kvregistry-bench-")
	if err != nil {
		return nil, err
	}
	b := &bench{options: o, progress: newProgress(), dir: dir, tokens: filepath.Join(dir, "tokens.yaml"), began: time.Now(), load: loadAverage()}
	if b.secret, err = token.Add(b.tokens, api.Grant{Name: "bench", Role: api.Worker, Namespaces: []string{"default"}}); err != nil {
		b.close()
		return nil, err
	}
	return b, nil
}

func (b *bench) close() {
	b.progress.stop()
	_ = os.RemoveAll(b.dir)
}

// run gives a measure the machine to itself: all that it starts ends with it.
func (b *bench) run(ctx context.Context, m measure) error {
	b.scratch = filepath.Join(b.dir, m.name)
	if err := os.Mkdir(b.scratch, 0o700); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		for _, cleanup := range slices.Backward(b.cleanups) {
			cleanup()
		}
		b.cleanups = nil
		_ = os.RemoveAll(b.scratch)
	}()
	return m.run(ctx, b)
}

func (b *bench) atEnd(cleanup func()) { b.cleanups = append(b.cleanups, cleanup) }

// scaled applies -scale to a count.
func (b *bench) scaled(full, least int) int {
	return max(int(math.Round(float64(full)*b.scale)), least)
}

// await repeats try until it succeeds, and returns its last error if it never does.
func await(ctx context.Context, what string, try func() error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		err := try()
		if err == nil {
			return nil
		}
		if !retry.Sleep(ctx, 5*time.Millisecond) {
			return fmt.Errorf("waiting until %s: %w", what, err)
		}
	}
}
