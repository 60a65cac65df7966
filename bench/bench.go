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

// waitTimeout bounds every wait for something that should take seconds.
const waitTimeout = 2 * time.Minute

// bench is one run: what its measures share, and what they have found.
type bench struct {
	options
	progress *progress
	// These belong to the measure that is running.
	scratch, tokens, secret string
	cleanups                []func()

	began             time.Time
	load, etcdVersion string
	rows              []row
}

// run gives a measure the machine to itself: all that it starts ends with it.
func (b *bench) run(ctx context.Context, m measure) error {
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		b.cleanUpTo(0)
	}()
	return attempt(func() {
		b.scratch = must(os.MkdirTemp("", "kvregistry-bench-"))
		b.atEnd(func() { _ = os.RemoveAll(b.scratch) })
		b.tokens = filepath.Join(b.scratch, "tokens.yaml")
		b.secret = must(token.Add(b.tokens, api.Grant{Name: "bench", Role: api.Worker, Namespaces: []string{"default"}}))
		m.run(ctx, b)
	})
}

func (b *bench) atEnd(cleanup func()) { b.cleanups = append(b.cleanups, cleanup) }

// cleanUpTo ends what was started after the given number of calls of atEnd.
func (b *bench) cleanUpTo(mark int) {
	for _, cleanup := range slices.Backward(b.cleanups[mark:]) {
		cleanup()
	}
	b.cleanups = b.cleanups[:mark]
}

// scaled applies -scale to a count.
func (b *bench) scaled(full, least int) int {
	return max(int(math.Round(float64(full)*b.scale)), least)
}

// await repeats try until it succeeds, and returns its last error if it never does.
func await(ctx context.Context, what string, try func() error) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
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
