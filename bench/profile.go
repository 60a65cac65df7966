package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sync/errgroup"
)

// profiled runs work. With -profile it saves the server's CPU profile meanwhile,
// and its heap afterwards. A profile cannot be cut short, so the first comes in
// pieces, which `go tool pprof NAME.cpu.*` adds up.
func (b *bench) profiled(ctx context.Context, name string, r *registry, work func()) {
	if b.profiles == "" {
		work()
		return
	}
	check(os.MkdirAll(b.profiles, 0o755))
	name = strings.Trim(regexp.MustCompile(`[^a-z0-9]+`).ReplaceAllString(strings.ToLower(name), "-"), "-")
	piece := func(i int) string { return filepath.Join(b.profiles, fmt.Sprintf("%s.cpu.%03d", name, i)) }
	for i := 0; os.Remove(piece(i)) == nil; i++ { // An earlier run may have left more.
		continue
	}
	save := func(query, path string) error {
		body, err := fetch(r.pprof, request(http.MethodGet, "/debug/pprof/"+query, "", nil))
		if err != nil {
			return fmt.Errorf("profiling: %w", err)
		}
		return os.WriteFile(path, body, 0o644)
	}
	working, done := context.WithCancel(ctx)
	var group errgroup.Group
	group.Go(func() (err error) {
		for i := 0; err == nil && (i == 0 || working.Err() == nil); i++ {
			err = save("profile?seconds=2", piece(i))
		}
		return err
	})
	err := attempt(work)
	done()
	check(errors.Join(err, group.Wait()))
	check(save("heap?gc=1", filepath.Join(b.profiles, name+".heap")))
}
