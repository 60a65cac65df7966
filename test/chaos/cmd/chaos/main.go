// Command chaos is the long fault run of `make chaos`.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"

	"github.com/kvregistry/kvregistry/test/chaos"
	"github.com/kvregistry/kvregistry/test/chaos/validate"
)

func main() {
	config := chaos.Config{Progress: os.Stdout}
	flag.StringVar(&config.Binary, "binary", os.Getenv("KVREGISTRY_TEST_BINARY"), "the kvregistry to run")
	flag.Uint64Var(&config.Seed, "seed", 1, "decides the faults and the engines' actions")
	flag.IntVar(&config.Faults, "faults", 200, "the fewest faults")
	flag.IntVar(&config.Operations, "operations", 100_000, "the fewest answered requests")
	flag.DurationVar(&config.MaxHold, "hold", 4500*time.Millisecond, "the longest that a fault lasts")
	flag.StringVar(&config.Evidence, "evidence", "", "directory for the history and logs of a run that fails")
	mutants := flag.Bool("mutants", false, "run the servers that lack a safeguard, and expect each to be caught")
	noise := flag.Duration("noise", 45*time.Second, "how long the noisy namespace runs in each scene")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	var err error
	if *mutants {
		err = checkMutants(ctx, config)
	} else {
		err = errors.Join(checkServer(ctx, config), checkTenants(ctx, config.Binary, *noise))
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "chaos:", err)
		os.Exit(1)
	}
}

func checkServer(ctx context.Context, config chaos.Config) error {
	if config.Binary == "" || config.MaxHold <= 0 {
		return errors.New("give -binary, as `make chaos` does, and a positive -hold")
	}
	report, err := chaos.Run(ctx, config)
	if report == nil {
		return err
	}
	fmt.Print(report)
	if len(report.Violations) > 0 {
		err = errors.Join(err, errors.New("a promise was broken"))
	}
	if err != nil && config.Evidence != "" {
		err = fmt.Errorf("%w\nthe history and the logs are in %s", err, config.Evidence)
	}
	return err
}

func checkTenants(ctx context.Context, binary string, length time.Duration) (err error) {
	for _, scene := range chaos.TenantScenes() {
		report, failed := scene(ctx, binary, length)
		fmt.Print(report)
		if len(report.Violations) > 0 {
			failed = errors.Join(failed, errors.New("a quiet namespace was hurt"))
		}
		err = errors.Join(err, failed)
	}
	return err
}

func checkMutants(ctx context.Context, config chaos.Config) error {
	for _, mutant := range chaos.Mutants() {
		if err := catch(ctx, mutant, config.Seed); err != nil {
			return fmt.Errorf("mutant %s: %w", mutant.Name, err)
		}
	}
	return nil
}

// catch tries several short runs, since a missing safeguard shows only in a race.
func catch(ctx context.Context, mutant chaos.Mutant, seed uint64) error {
	const tries = 5
	binary, err := mutant.Build()
	if err != nil {
		return err
	}
	for try := range uint64(tries) {
		report, err := chaos.Run(ctx, chaos.Config{
			Binary: binary, Seed: seed + try, Faults: 6, Only: mutant.Fault, MaxHold: mutant.MaxHold, ConvergeTimeout: 25 * time.Second,
		})
		if err != nil {
			return err
		}
		found := report.Breaches()
		fmt.Printf("mutant %s, seed %d: %d violations in %d operations\n", mutant.Name, report.Seed, len(report.Violations), report.Answered)
		for breach, n := range found {
			fmt.Printf("%8d  %s\n", n, breach)
		}
		if !slices.ContainsFunc(mutant.Expect, func(b validate.Breach) bool { return found[b] == 0 }) {
			return nil
		}
	}
	return fmt.Errorf("the checker did not find %q in %d runs", mutant.Expect, tries)
}
