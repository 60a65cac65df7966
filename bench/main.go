// Command bench runs kvregistry beside its baselines, as real processes on
// loopback, and prints medians and ratios. It fails on an error or a wrong
// answer, and never on a slow figure. docs/internals.md has the method.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

type measure struct {
	name string
	run  func(context.Context, *bench)
}

func measures() []measure {
	return []measure{
		{"peers", peerCacheBytes},
		{"restarts", lookupsDuringRestarts},
		{"handshake", coldHandshakes},
		{"takeover", takeovers},
		{"fleet", steadyFleet},
		{"cold-nodes", coldNodes},
		{"cold-ranks", coldRanks},
		{"squeeze", squeezedReplicas},
	}
}

type options struct {
	binary, root, only, serverFlags, profiles string
	scale                                     float64
	round, hold, starve                       time.Duration
	repeats, connections, pool                int
	write                                     bool
}

func main() {
	testkit.LoopbackOnly() // One baseline is SGLang's own server.
	var o options
	flag.StringVar(&o.binary, "binary", os.Getenv("KVREGISTRY_TEST_BINARY"), "the kvregistry `binary`")
	flag.StringVar(&o.root, "root", ".", "the repository's `directory`")
	flag.StringVar(&o.only, "only", "", "`measures` to run, with commas: "+strings.Join(measureNames(), ","))
	flag.Float64Var(&o.scale, "scale", 1, "`factor` on the numbers of engines, watchers and samples, up to 1")
	flag.DurationVar(&o.round, "round", 1500*time.Millisecond, "one contender's turn")
	flag.IntVar(&o.repeats, "repeats", 5, "turns of each contender")
	flag.DurationVar(&o.hold, "hold", 10*time.Second, "how long the fleet is held under lookups")
	flag.DurationVar(&o.starve, "starve", time.Minute, "how long a fleet is kept short of CPU")
	flag.IntVar(&o.connections, "connections", 32, "connections that look up")
	flag.IntVar(&o.pool, "pool", 512, "connections that a fleet renews on; it registers on half as many more")
	flag.StringVar(&o.serverFlags, "server-flags", "", "more `flags` for kvregistry serve, with spaces")
	flag.StringVar(&o.profiles, "profile", "", "`directory` for the server's CPU and heap profiles")
	flag.BoolVar(&o.write, "write", false, "put the results in "+pagePath)
	flag.Parse()
	if err := run(o); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func measureNames() (names []string) {
	for _, m := range measures() {
		names = append(names, m.name)
	}
	return names
}

// chosen checks the options, and returns the measures that they ask for.
func (o *options) chosen() ([]measure, error) {
	switch {
	case flag.NArg() > 0:
		return nil, fmt.Errorf("%q is not a flag: pick measures with -only", flag.Arg(0))
	case o.binary == "":
		return nil, errors.New("give -binary, or run make bench")
	case !(o.scale > 0 && o.scale <= 1):
		return nil, fmt.Errorf("-scale is %v: want more than 0 and at most 1", o.scale)
	case min(o.round, o.hold) <= 0 || min(o.repeats, o.connections, o.pool) <= 0:
		return nil, errors.New("-round, -hold, -repeats, -connections and -pool must be positive")
	case o.round*time.Duration(o.repeats) > longestTurns:
		return nil, fmt.Errorf("-round times -repeats is over %v: the engines that are looked up would expire", longestTurns)
	case o.write && o.only != "":
		return nil, errors.New("-write replaces the whole table, so it does not go with -only")
	case o.only == "":
		return measures(), nil
	}
	names := strings.Split(o.only, ",")
	for _, name := range names {
		if !slices.Contains(measureNames(), name) {
			return nil, fmt.Errorf("-only has %q: want some of %s", name, strings.Join(measureNames(), ","))
		}
	}
	return slices.DeleteFunc(measures(), func(m measure) bool { return !slices.Contains(names, m.name) }), nil
}

func run(o options) error {
	chosen, err := o.chosen()
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	b := &bench{options: o, progress: newProgress(), began: time.Now(), load: loadAverage()}
	defer b.progress.stop()
	// One failure does not throw away the rest of a long run.
	var failures []error
	for i, m := range chosen {
		b.progress.begin(fmt.Sprintf("%d/%d %s", i+1, len(chosen), m.name))
		err := b.run(ctx, m)
		if ctx.Err() != nil {
			return errors.New("interrupted")
		}
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", m.name, err))
			b.progress.print(m.name + " failed: " + err.Error() + "\n")
		}
	}
	b.progress.print("\n" + b.setting() + "\n")
	if len(failures) > 0 || !o.write {
		return errors.Join(failures...)
	}
	return attempt(b.publish)
}
