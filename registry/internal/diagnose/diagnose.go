// Package diagnose works out what is wrong in a namespace. It does no I/O, and reads no clock.
package diagnose

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
	"github.com/kvregistry/kvregistry/registry/internal/store"
	"github.com/kvregistry/kvregistry/registry/internal/view"
)

// The codes of findings. docs/troubleshooting.md describes each.
const (
	cannotServe     = "model_cannot_serve"
	unpaired        = "unpaired"
	doubtfulPairs   = "doubtful_pairs"
	uncheckedPairs  = "unchecked_pairs"
	conflict        = "conflict"
	onLoopback      = "loopback_address"
	stillRunning    = "superseded_running"
	engineDown      = "engine_down"
	crashLoop       = "crash_loop"
	missingRanks    = "missing_ranks"
	stuckStarting   = "stuck_starting"
	unready         = "unready"
	engineWarning   = "engine_warning"
	peerUnreachable = "peer_unreachable"
	storeFilling    = "store_filling"
	withoutEtcd     = "etcd_unreachable"
	overloaded      = "overloaded"
	replicaLost     = "replica_lost"
	memberLost      = "etcd_member_lost"

	routerCannotServe = "router_cannot_serve"
	routerUnreachable = "router_unreachable"
	routerStuck       = "router_stuck"
	routerProblem     = "router_problem"
	wrongModel        = "wrong_model"
	wrongPairs        = "wrong_pairs"
	feedLost          = "feed_lost"
	feedWithoutWatch  = "feed_without_watch"
	probeFailed       = "probe_failed"
	engineHeld        = "engine_held"
)

// Kind is a code with one of the severities that it can have.
type Kind struct {
	Code     string
	Severity engine.Severity
}

// Kinds lists them all, so that a metric can be 0 before its first finding.
func Kinds() (kinds []Kind) {
	for severity, codes := range map[engine.Severity][]string{
		engine.SeverityCritical: {peerUnreachable, cannotServe, storeFilling, routerCannotServe, routerUnreachable, wrongModel},
		engine.SeverityWarning: {
			unpaired, doubtfulPairs, conflict, engineDown, crashLoop, missingRanks, stuckStarting, unready, storeFilling, withoutEtcd,
			peerUnreachable, onLoopback, stillRunning, overloaded, replicaLost, memberLost,
			routerStuck, routerProblem, wrongPairs, feedLost, feedWithoutWatch, probeFailed, engineHeld,
		},
		engine.SeverityInfo: {doubtfulPairs, uncheckedPairs, engineDown, engineWarning, replicaLost, feedLost, engineHeld},
	} {
		for _, code := range codes {
			kinds = append(kinds, Kind{code, severity})
		}
	}
	return kinds
}

// Namespace returns the findings and the restarts of one namespace's engines, which may come in any order and have those pools.
// Its feeds come in the order of their starts.
func Namespace(
	boots []*view.Boot, pools plan.Pools, feeds []*store.FeedRecord, events []*store.EventBatch, now time.Time,
) engine.Findings {
	summaries := make([]*engine.Summary, len(boots))
	byName := make(map[string]*view.Boot, len(boots))
	var findings []engine.Finding
	for i, b := range boots {
		summaries[i], byName[b.Summary.Name] = &b.Summary, b
		findings = append(findings, ofEngine(b, now)...)
	}
	conflicts := ofClaims(boots, byName, now)
	findings = slices.Concat(findings, ofPairing(summaries, pools, byName, conflicts), ofUnreachable(pools, byName), conflicts)
	findings = append(findings, ofFeeds(feeds, byName, now)...)
	Sort(findings)
	return engine.Findings{Findings: findings, Restarts: restarts(events, byName, now), Rollouts: rollouts(boots)}
}

var quotedCommand = regexp.MustCompile("`(kvregistry [^`]+)`")

// Assign gives findings their namespace, and the commands in their advice too, so that those work as shown.
func Assign(found *engine.Findings, namespace string) {
	for i := range found.Restarts {
		found.Restarts[i].Namespace = namespace
	}
	for i := range found.Rollouts {
		found.Rollouts[i].Namespace = namespace
	}
	advice := map[string]string{}
	for i := range found.Findings {
		f := &found.Findings[i]
		if advice[f.Advice] == "" {
			advice[f.Advice] = quotedCommand.ReplaceAllString(f.Advice, "`$1 -n "+namespace+"`")
		}
		f.Namespace, f.Advice = namespace, advice[f.Advice]
	}
}

// Sort puts the gravest findings first, and among those the newest.
func Sort(findings []engine.Finding) {
	slices.SortFunc(findings, func(a, b engine.Finding) int {
		if order := cmp.Or(a.Severity.Compare(b.Severity), b.Since.Compare(a.Since)); order != 0 {
			return order
		}
		return cmp.Or(strings.Compare(a.Code, b.Code), slices.Compare(a.Engines, b.Engines), strings.Compare(a.Detail, b.Detail))
	})
}

// restarts counts events, since a name's history has only its last boots.
func restarts(events []*store.EventBatch, boots map[string]*view.Boot, now time.Time) (found []engine.Restart) {
	index, since := map[string]int{}, now.Add(-time.Hour)
	for _, batch := range slices.Backward(events) {
		e := &batch.Events[len(batch.Events)-1]
		if !e.Restart || e.At.Before(since) {
			continue
		}
		if i, seen := index[e.Engine]; seen {
			found[i].Times++
			continue
		}
		restart := engine.Restart{Engine: e.Engine, Times: 1, LastAt: e.At}
		if b := boots[e.Engine]; b != nil && len(b.Record.Past) > 0 {
			restart.After = b.Record.Past[0].Reason
		}
		index[e.Engine], found = len(found), append(found, restart)
	}
	return found
}

// FirstFew joins the first items of a total, and counts the rest.
func FirstFew[T any](items []T, total int) string {
	const most = 4
	var words []string
	for _, item := range items[:min(len(items), most)] {
		words = append(words, fmt.Sprint(item))
	}
	if total > most {
		words = append(words, fmt.Sprintf("and %d more", total-most))
	}
	return strings.Join(words, ", ")
}
