// Package chaos runs a fleet on three replicas and three etcd members, breaks
// them, and checks what was answered. Its tests also try each fault alone.
package chaos

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"time"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
	"github.com/kvregistry/kvregistry/test/chaos/faults"
	"github.com/kvregistry/kvregistry/test/chaos/history"
	"github.com/kvregistry/kvregistry/test/chaos/traffic"
	"github.com/kvregistry/kvregistry/test/chaos/validate"
)

const (
	replicas = 3
	// roundsPerSurvey is the most rounds of faults between two checks of convergence.
	roundsPerSurvey = 6
	// stepTime bounds each step of the harness itself.
	stepTime = 2 * time.Minute
)

// Config describes a run. It ends once every minimum has been reached.
type Config struct {
	// Binary is the kvregistry to run.
	Binary string
	// Seed decides the faults and the engines' actions. Timing is the machine's.
	Seed                      uint64
	Faults, Operations, Kinds int
	// MaxHold is the longest that a fault lasts.
	MaxHold time.Duration
	// Only, if given, names the one fault to inject.
	Only string
	// ConvergeTimeout is how long the fleet may take to converge. The default is a minute.
	ConvergeTimeout time.Duration
	// Progress, if not nil, gets a line after each survey.
	Progress io.Writer
	// Evidence, if given, is a directory for the history and the logs of a run that
	// fails, or in which a watcher wrongly lost an engine.
	Evidence string
}

type run struct {
	Config
	cluster  *testcluster.Cluster
	log      *history.Log
	traffic  *traffic.Traffic
	injector *faults.Injector
	report   Report
}

// Run returns an error if a process crashes or the harness fails. Broken
// promises are in the report.
func Run(ctx context.Context, config Config) (*Report, error) {
	r := &run{Config: config, report: Report{Seed: config.Seed}}
	if _, err := testkit.EtcdBinary(); err != nil {
		return nil, err
	}
	starting, cancel := context.WithTimeout(ctx, stepTime)
	defer cancel()
	var err error
	r.cluster, err = testcluster.Start(starting, testcluster.Options{Flags: faults.EtcdFlags()})
	if err != nil {
		return nil, err
	}
	defer r.cluster.Close()
	if err := r.startReplicas(starting); err != nil {
		return nil, err
	}
	fed, err := startFedFleet(starting, r.Binary, r.cluster.Dir, r.cluster.URLs(), history.TTL)
	if err != nil {
		_, _ = fed.close()
		return nil, err
	}
	r.log = history.NewLog()
	r.traffic = traffic.Start(r.cluster.URLs(), r.Seed, r.log)
	r.injector = &faults.Injector{
		Cluster: r.cluster, Log: r.log, Random: rand.New(rand.NewPCG(r.Seed, 0)), LoseReplies: r.traffic.LoseReplies,
		MaxHold: r.MaxHold, Only: r.Only,
	}
	err = r.loop(ctx)
	r.traffic.Close()
	r.report.Duration = r.log.Now()
	dropped, crashed := fed.close()
	err = errors.Join(err, crashed, r.cluster.Crashed())
	if ctx.Err() != nil {
		return nil, err
	}
	r.cluster.KillEtcd()

	h := r.log.History()
	r.report.count(h)
	r.report.Violations = append(validate.Check(h), dropped...)
	if r.Evidence != "" && (err != nil || len(r.report.Violations)+r.report.FalseDeaths > 0) {
		err = errors.Join(err, keepEvidence(r.Evidence, h, r.cluster.Dir))
	}
	return &r.report, err
}

func (r *run) startReplicas(ctx context.Context) error {
	for range replicas {
		if _, err := r.cluster.StartReplica(ctx, r.Binary, "--settle", history.TTL.String()); err != nil {
			return err
		}
	}
	member := r.cluster.Members[0]
	status, err := member.Client.Status(ctx, member.Addr)
	if err == nil {
		r.report.Etcd = status.Version
	}
	return err
}

func (r *run) loop(ctx context.Context) error {
	for r.survey(ctx) && !r.enough() {
		if err := r.injectFaults(ctx); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (r *run) injectFaults(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, stepTime+roundsPerSurvey*r.MaxHold)
	defer cancel()
	if err := r.injector.SaveSnapshot(ctx); err != nil {
		return err
	}
	for range roundsPerSurvey {
		// A pause shorter than the settling time lets the next faults hit a recovery.
		time.Sleep(300 * time.Millisecond)
		if lostData, err := r.injector.Round(ctx); err != nil || lostData || r.enough() {
			return err
		}
	}
	return nil
}

func (r *run) enough() bool {
	kinds := map[string]bool{}
	for _, f := range r.log.History().Faults {
		kinds[f.Name] = true
	}
	injected, answered := r.log.Progress()
	return injected >= r.Faults && answered >= r.Operations && len(kinds) >= r.Kinds
}

// survey waits for everyone to agree, records the outcome, and reports whether they did.
func (r *run) survey(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(r.ConvergeTimeout, time.Minute))
	defer cancel()
	began := time.Now()
	defer r.traffic.Pause(ctx)()
	survey := r.traffic.Survey()
	for len(validate.Disagreements(survey)) > 0 && ctx.Err() == nil {
		time.Sleep(250 * time.Millisecond)
		survey = r.traffic.Survey()
	}
	r.log.AddSurvey(survey)
	r.report.Convergence = append(r.report.Convergence, time.Since(began))
	if r.Progress != nil {
		injected, answered := r.log.Progress()
		fmt.Fprintf(r.Progress, "%7v  %d of %d faults, %d of %d operations\n", r.log.Now().Round(time.Second), injected, r.Faults, answered, r.Operations)
	}
	return len(validate.Disagreements(survey)) == 0
}
