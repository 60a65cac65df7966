package server

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"
)

// reloader keeps a value in step with some files. It polls their contents,
// which unlike file events also works for mounted secrets and over NFS.
type reloader[T any] struct {
	what  string
	log   zerolog.Logger
	paths []string
	parse func(files [][]byte) (T, error)
	files [][]byte
	value atomic.Pointer[T]
}

func newReloader[T any](what string, log zerolog.Logger, parse func([][]byte) (T, error), paths ...string) (*reloader[T], error) {
	r := &reloader[T]{what: what, log: log, paths: paths, parse: parse}
	_, err := r.load()
	return r, err
}

func (r *reloader[T]) get() T { return *r.value.Load() }

func (r *reloader[T]) load() (changed bool, err error) {
	files := make([][]byte, len(r.paths))
	for i, path := range r.paths {
		files[i], err = os.ReadFile(path)
		if err != nil {
			return false, fmt.Errorf("reading the %s: %w", r.what, err)
		}
	}
	if slices.EqualFunc(files, r.files, bytes.Equal) {
		return false, nil
	}
	value, err := r.parse(files)
	if err != nil {
		return false, fmt.Errorf("reading the %s in %s: %w", r.what, strings.Join(r.paths, ", "), err)
	}
	r.files = files
	r.value.Store(&value)
	return true, nil
}

// run keeps the last good value while the files are bad.
func (r *reloader[T]) run(ctx context.Context) {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()
	var complaint string
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		switch changed, err := r.load(); {
		case err == nil:
			complaint = ""
			if changed {
				r.log.Info().Msg("reloaded the " + r.what)
			}
		case err.Error() != complaint:
			complaint = err.Error()
			r.log.Error().Err(err).Msg("keeping the previous " + r.what)
		}
	}
}
