package client_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/plan"
)

func names(engines []engine.Summary) (list []string) {
	for _, s := range engines {
		list = append(list, s.Name)
	}
	return list
}

func TestATableConvergesAfterADisconnection(t *testing.T) {
	t.Parallel()
	proxy, direct := testkit.NewHTTPProxy(t, sharedURL()), connect(t)
	for _, name := range []string{"drained", "gone", "restarted", "unchanged"} {
		publish(t, direct, name, newBoot(engine.Prefill, 1, 0))
	}
	table, changes := watchTable(t, connect(t, proxy.URL))
	proxy.Cut()
	testkit.Eventually(t, "the table notices", func() bool { return !table.Status().Connected })
	kept, status := table.Engines()
	equal(t, "while away", []any{len(kept), status.Synced, status.Settled, engine.CodeOf(status.Err)}, []any{4, true, false, engine.CodeUnavailable})

	must(direct.Drain(t.Context(), "drained", engine.DrainRequest{}))(t)
	testkit.Check(t, direct.Evict(t.Context(), "gone", ""))
	publish(t, direct, "new", newBoot(engine.Prefill, 1, 0))
	publish(t, direct, "restarted", newBoot(engine.Prefill, 1, 0))
	proxy.Heal()
	changes.await(t, 9)
	table.Close()
	equal(t, "changes", changes.all()[4:], []string{"drained draining", "gone down evicted", "new ready", "restarted down superseded", "restarted ready"})
	got, _ := table.Engines()
	equal(t, "table", got, read(direct.List(t.Context(), client.ListQuery{}))(t).Engines)
}

func TestASilentStreamIsReplaced(t *testing.T) {
	t.Parallel()
	proxy := testkit.NewHTTPProxy(t, sharedURL())
	c := connect(t, proxy.URL, sharedURL())
	c.SetSilence(time.Second)
	_, changes := watchTable(t, c)
	proxy.HoldWatches()
	publish(t, connect(t), "p", newBoot(engine.Prefill, 1, 0))
	equal(t, "changes", changes.await(t, 1), []string{"p ready"})
}

func TestATableLeavesAnUnsettledReplicaForASettledOne(t *testing.T) {
	t.Parallel()
	var options registrytest.Options
	options.Registry.Settle = time.Hour
	behind := registrytest.Start(t, options)
	publish(t, connect(t), "p", newBoot(engine.Prefill, 1, 0))
	table, changes := watchTable(t, connect(t, behind.URL, sharedURL()))
	equal(t, "changes", changes.await(t, 1), []string{"p ready"})
	equal(t, "settled", table.Status().Settled, true)
}

func TestAHangingServerDoesNotDelayAnUnsettledTable(t *testing.T) {
	t.Parallel()
	var options registrytest.Options
	options.Registry.Settle = time.Hour
	registry := registrytest.Start(t, options)
	hanging := testkit.NewHTTPProxy(t, registry.URL)
	hanging.Set(testkit.Hang)
	_, changes := watchTable(t, connect(t, registry.URL, hanging.URL))
	testkit.Eventually(t, "the other server is tried", func() bool { return hanging.Count("/engines") > 0 })
	// At one attempt on the other server for each event, these would outlast the test's timeout.
	direct := connect(t, registry.URL)
	for i := range 50 {
		publish(t, direct, fmt.Sprint("p", i), newBoot(engine.Prefill, 1, 0))
	}
	changes.await(t, 50)
}

func TestAnUnsyncedTableIsNotAnEmptyFleet(t *testing.T) {
	t.Parallel()
	proxy := testkit.NewHTTPProxy(t, sharedURL())
	proxy.Cut()
	var statuses callLog[client.TableStatus]
	table := connect(t, proxy.URL).NewTable(client.TableOptions{OnStatus: statuses.add})
	defer table.Close()
	soon, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	equal(t, "waiting", errors.Is(table.Wait(soon), context.DeadlineExceeded), true)
	_, err := table.PairsWith("p")
	wantCode(t, err, engine.CodeUnavailable)

	proxy.Heal()
	testkit.Check(t, table.Wait(waitContext(t)))
	equal(t, "statuses", statuses.all(), []client.TableStatus{{Synced: true, Connected: true, Settled: true}})
	_, err = table.PairsWith("p")
	wantCode(t, err, engine.CodeNotFound)

	refused := connect(t).NewTable(client.TableOptions{Filter: client.Filter{Role: "router"}})
	defer refused.Close()
	wantCode(t, refused.Wait(waitContext(t)), engine.CodeInvalid)
}

func TestATablePairsAndRoutesWithoutTheNetwork(t *testing.T) {
	t.Parallel()
	proxy, direct := testkit.NewHTTPProxy(t, sharedURL()), connect(t)
	canary := newBoot(engine.Decode, 2, 0)
	canary.Model.Name = "next"
	for name, boot := range map[string]engine.Registration{
		"p": newBoot(engine.Prefill, 2, 0), "d": newBoot(engine.Decode, 4, 0), "both": newBoot(engine.Both, 2, 0),
		"canary": canary, "drained": newBoot(engine.Decode, 2, 0), "gone": newBoot(engine.Decode, 2, 0),
	} {
		publish(t, direct, name, boot)
	}
	must(direct.Drain(t.Context(), "drained", engine.DrainRequest{}))(t)
	testkit.Check(t, direct.Evict(t.Context(), "gone", ""))
	table, _ := watchTable(t, connect(t, proxy.URL))
	proxy.Cut()

	equal(t, "p's partners", names(must(table.PairsWith("p"))(t)), []string{"both", "d"})
	for _, name := range []string{"p", "d", "both", "canary", "drained"} {
		equal(t, name+"'s partners", names(must(table.PairsWith(name))(t)), names(read(direct.List(t.Context(), client.ListQuery{PairsWith: name}))(t).Engines))
	}
	local := must(table.Transfer("p", "d", plan.TransferOptions{}))(t)
	equal(t, "endpoint", local.Consumer.Endpoint, read(direct.Get(t.Context(), "d"))(t).Endpoint)
	for consumer, code := range map[string]engine.Code{
		"canary": engine.CodeIncompatible, "drained": engine.CodeNotRoutable, "gone": engine.CodeDown, "unknown": engine.CodeNotFound,
	} {
		_, err := table.Transfer("p", consumer, plan.TransferOptions{})
		if code == engine.CodeNotFound { // Without a watch, the table cannot know.
			wantCode(t, err, engine.CodeUnavailable)
		} else {
			wantCode(t, err, code)
		}
		_, _, err = direct.Transfer(t.Context(), "p", consumer, plan.TransferOptions{})
		wantCode(t, err, code)
	}
}

func TestServingOutlastsTheRegistry(t *testing.T) {
	t.Parallel()
	const ttl = 2
	for name, wipe := range map[string]bool{"restarted": false, "wiped": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var options registrytest.Options
			options.Registry.Settle = 5 * time.Second
			registry := registrytest.Start(t, options)
			c, boot := connect(t, registry.URL), withTTL(newBoot(engine.Prefill, 2, 0), ttl)
			processes := []*client.Registration{register(t, c, "p", share(boot, 0, 1)), register(t, c, "p", share(boot, 1, 2))}
			dying := register(t, c, "dies", withTTL(newBoot(engine.Prefill, 1, 0), ttl))
			before := *read(c.Get(t.Context(), "p"))(t)
			table, changes := watchTable(t, c)
			peers, drops := newCache(t, c, client.PeerCacheOptions{})
			lookUp(t, peers, "p")

			registry.Stop()
			dying.Abandon()
			time.Sleep(3 * ttl * time.Second) // The outage must outlast the leases, and a stopped registry gives no signal.
			equal(t, "a hit meanwhile", lookUp(t, peers, "p").Engine.BootID, boot.BootID)
			_, err := peers.Lookup(t.Context(), client.LookupQuery{Name: "dies"})
			wantCode(t, err, engine.CodeUnavailable)
			options.Listen = strings.TrimPrefix(registry.URL, "http://")
			if wipe {
				registrytest.Start(t, options)
			} else {
				registry.Restart()
			}

			changes.await(t, 3)
			testkit.Eventually(t, "the table settles", func() bool { return table.Status().Settled })
			after, _ := table.Get("p")
			equal(t, "the boot", []any{after.BootID, after.Generation, after.Version}, []any{before.BootID, before.Generation, before.Version})
			// After a wipe the boot has a new start time, which is a change.
			for _, change := range changes.all() {
				if change != "p ready" && change != "dies ready" && change != "dies down expired" {
					t.Errorf("the router was told %q", change)
				}
			}
			testkit.Eventually(t, "the dead engine goes", func() bool { _, ok := table.Get("dies"); return !ok })
			equal(t, "drops", len(drops.all()), 0)
			testkit.Check(t, errors.Join(processes[0].Err(), processes[1].Err()))
		})
	}
}

func TestAWatchFailsOverFromAServerThatNeverAnswers(t *testing.T) {
	t.Parallel()
	proxy := testkit.NewHTTPProxy(t, sharedURL())
	proxy.Set(testkit.Hang)
	table, _ := watchTable(t, connect(t, proxy.URL, sharedURL()))
	equal(t, "attempts and state", []any{proxy.Count("/watch"), table.Status().Connected}, []any{1, true})
}

func TestATableCanFollowNamedEnginesInLeanForm(t *testing.T) {
	t.Parallel()
	c := connect(t)
	for _, name := range []string{"chosen", "other"} {
		publish(t, c, name, newBoot(engine.Prefill, 1, 0))
	}
	table := c.NewTable(client.TableOptions{Engines: []string{"chosen"}, Lean: true})
	defer table.Close()
	testkit.Check(t, table.Wait(waitContext(t)))
	engines, _ := table.Engines()
	equal(t, "the table", []int{len(engines), len(engines[0].Replicas)}, []int{1, 0})
}
