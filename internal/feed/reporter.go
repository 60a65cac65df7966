package feed

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"golang.org/x/time/rate"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	// The reporter looks at the latest report ten times in a TTL. It sends a change that it has seen twice in a row.
	looksPerTTL = 10
	// After a burst of changes, a feed that flaps writes once in a TTL.
	changeBurst = 10
	// A report that differs only in its wording waits for so many TTLs.
	rewordingTTLs = 6
	// A feed says that it has no watch after so many TTLs in which it could report.
	noWatchTTLs = 3
	// hungAfter is how long a step may take before the router counts as unreadable.
	hungAfter = time.Minute
	// goodbyeTimeout is how long the registry may hold up a feed's exit, for the last report and again for the release.
	goodbyeTimeout = time.Second
)

// ReportOptions say what a feed reports to the registry. Without a Kind it reports nothing.
type ReportOptions struct {
	// Kind and Router are the arguments of `kvregistry feed`.
	Kind, Router string
	// Secrets are kept out of the report.
	Secrets []string
	// TTLSeconds is that of the feed's lease. The default is engine.DefaultTTL.
	TTLSeconds int
}

func newObserver(o Options) *observer {
	host, _ := os.Hostname() // A report may have none.
	router := o.Report.Router
	if path, err := filepath.Abs(router); err == nil && o.Report.Kind == "llm-d" {
		router = path
	}
	f := o.Filter
	return &observer{secrets: o.Report.Secrets, identity: engine.FeedReport{
		Kind: o.Report.Kind, Router: engine.FeedText(router), Host: host, TTLSeconds: cmp.Or(o.Report.TTLSeconds, engine.DefaultTTL),
		Selector: engine.FeedSelector{Role: f.Role, Model: engine.FeedText(f.Model), Revision: engine.FeedText(f.Revision), Labels: f.Labels},
	}}
}

// startReporting returns the function that removes the report, which takes two goodbyeTimeouts at most.
func (l *loop) startReporting(ctx context.Context, c *client.Client) (stop func()) {
	l.observer, l.reporter = newObserver(l.Options), &reporter{client: c, log: l.Log, metrics: l.Metrics, table: l.source.table}
	ctx, cancel := context.WithCancel(ctx)
	var running sync.WaitGroup
	if l.Report.Kind != "" {
		running.Go(func() { l.reporter.run(ctx, time.Duration(l.observer.identity.TTLSeconds)*time.Second) })
	}
	return func() {
		cancel()
		running.Wait()
	}
}

// reporter keeps a feed's report in the registry. The feed's loop only sets latest, so it never waits for the registry.
type reporter struct {
	client  *client.Client
	log     *slog.Logger
	metrics *Metrics
	table   *client.Table
	latest  atomic.Pointer[engine.FeedReport]

	lease string
	pacer *pacer
	// tried says that the registry may have a report. leased says that it had one at the last call.
	tried, leased bool
	calledAt      time.Time
	failure       engine.Code
	// watchedAt is when the feed last had a watch, or could not report either.
	watchedAt time.Time
}

// run removes the report when ctx ends.
func (r *reporter) run(ctx context.Context, ttl time.Duration) {
	r.lease, r.pacer = uuid.NewString(), newPacer(ttl)
	// A report that is cut off could be stored after the release.
	calls, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	context.AfterFunc(ctx, func() { time.AfterFunc(goodbyeTimeout, cancel) })
	for retry.Sleep(ctx, ttl/looksPerTTL) {
		if report := r.current(ttl); report != nil {
			r.sync(calls, report, engine.RenewalInterval(ttl)-ttl/looksPerTTL)
		}
	}
	if !r.tried {
		return
	}
	goodbye, cancelGoodbye := context.WithTimeout(context.WithoutCancel(ctx), goodbyeTimeout)
	defer cancelGoodbye()
	if err := r.client.ReleaseFeed(goodbye, r.lease); err != nil && !r.pacer.sentAt.IsZero() {
		r.log.Warn("the registry was not told that this feed stops on purpose, so it will take it for lost", "error", err)
	}
}

// current adds to the latest report what the loop cannot say of itself. It is nil until the first step is over.
func (r *reporter) current(ttl time.Duration) *engine.FeedReport {
	latest := r.latest.Load()
	if latest == nil {
		return nil
	}
	report := *latest
	if started := r.metrics.stepStarted.Load(); started != nil && time.Since(*started) > hungAfter {
		report.Error = fmt.Sprintf("one check of it has taken over %v", hungAfter)
	}
	if r.table.Status().Connected || !r.leased || r.failure != "" {
		r.watchedAt = time.Now()
	}
	report.NoWatch = time.Since(r.watchedAt) > noWatchTTLs*ttl
	return &report
}

// sync makes the calls that are due. After a failure, none is due for an interval.
func (r *reporter) sync(ctx context.Context, report *engine.FeedReport, interval time.Duration) {
	now := time.Now()
	renewalDue := now.Sub(r.calledAt) >= interval
	if r.failure != "" && !renewalDue {
		return
	}
	// The renewal goes first, so that a registry that refuses or delays reports still has the feed for alive.
	var err error
	if r.leased && renewalDue {
		r.calledAt, err = now, r.client.RenewFeed(ctx, r.lease)
		if engine.CodeOf(err) == engine.CodeLeaseNotFound {
			r.leased, err = false, nil
		}
	}
	if err == nil && (!r.leased || r.pacer.due(report, now)) {
		r.tried = true
		_, err = r.client.ReportFeed(ctx, r.lease, report)
		if err == nil || !r.leased {
			r.calledAt = now
		}
		if err == nil {
			r.leased = true
			r.pacer.noteSent(report, now)
		}
	}
	r.noteOutcome(ctx, err)
}

// noteOutcome logs each kind of failure once. The feed's watch logs an outage of the registry, so that is no warning here.
func (r *reporter) noteOutcome(ctx context.Context, err error) {
	code := engine.CodeOf(err)
	if err != nil {
		code = cmp.Or(code, engine.CodeUnavailable)
	}
	if code != r.failure && code != "" {
		level := slog.LevelWarn
		if code == engine.CodeUnavailable {
			level = slog.LevelInfo
		}
		r.log.Log(ctx, level, "the feed cannot report to the registry, and feeds as before", "error", err)
	}
	r.failure = code
}

// pacer decides when a changed report is worth a write.
type pacer struct {
	sent   *engine.FeedReport
	sentAt time.Time
	// differed says that the last look found a change.
	differed       bool
	writes         *rate.Limiter
	rewordingPause time.Duration
}

func newPacer(ttl time.Duration) *pacer {
	return &pacer{writes: rate.NewLimiter(rate.Every(ttl), changeBurst), rewordingPause: rewordingTTLs * ttl}
}

func (p *pacer) due(report *engine.FeedReport, now time.Time) bool {
	differs, differed := !reflect.DeepEqual(withoutWording(report), withoutWording(p.sent)), p.differed
	p.differed = differs
	if differs {
		return differed && p.writes.TokensAt(now) >= 1
	}
	return now.Sub(p.sentAt) >= p.rewordingPause && !reflect.DeepEqual(report, p.sent)
}

func (p *pacer) noteSent(report *engine.FeedReport, now time.Time) {
	p.writes.AllowN(now, 1)
	p.sent, p.sentAt, p.differed = report, now, false
}

// withoutWording leaves out the texts, in which a port, a count or a time may differ at every step.
func withoutWording(report *engine.FeedReport) engine.FeedReport {
	r := *report
	if r.Error != "" {
		r.Error = "error"
	}
	if len(r.Problems) > 0 {
		r.Problems = []string{}
	}
	r.Engines = slices.Clone(r.Engines)
	for i := range r.Engines {
		r.Engines[i].Against, r.Engines[i].Reason = "", ""
	}
	return r
}
