package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kvregistry/kvregistry/internal/retry"
)

// coldNodes starts nodes of eight ranks, as agents register them: as they are, on one core, and losing a replica.
func coldNodes(ctx context.Context, b *bench) {
	title := fmt.Sprintf("A cold fleet of %s nodes starts on 3 replicas", count(b.coldEngines()))
	b.raceColdNodes(ctx, title)
	func() {
		defer b.cleanUpTo(len(b.cleanups))
		b.useOneCore()
		b.raceColdNodes(ctx, "The same on one core")
	}()
	set := b.startReplicaSet(ctx)
	f := set.start(ctx, b, true)
	f.runUntil(func() bool { return f.registered.Load() >= int64(len(f.members)/2) })
	set[1].Kill()
	_, took := f.finish()
	f.outlastTTL()
	b.report(row{what: "The same on all cores, with a replica killed halfway", got: took + ", " + set.expiries(f)})
}

// outlastTTL lets a lease that was lost just before the end come to light.
func (f *coldFleet) outlastTTL() {
	end := time.Now()
	check(await(f.ctx, "every member has renewed", func() error {
		if !f.renewedSince(end) {
			return errors.New("some have not")
		}
		return nil
	}))
}

func (b *bench) raceColdNodes(ctx context.Context, title string) {
	mark := len(b.cleanups)
	defer b.cleanUpTo(mark)
	set := b.startReplicaSet(ctx)
	f := set.start(ctx, b, true)
	var (
		ours float64
		got  string
	)
	b.profiled(ctx, title, set[0], func() { ours, got = f.finish() })
	f.outlastTTL()
	got += ", " + set.expiries(f)
	b.cleanUpTo(mark)

	f = b.startEtcdFleet(ctx, b.startEtcd(ctx, oneMember))
	theirs, baseline := f.finish()
	f.outlastTTL()
	b.report(row{what: title, got: got, baseline: "etcd: " + baseline + ", " + count(f.lost.Load()) + " false expiries", ratio: theirs / ours})
}

// coldRanks starts a process for each rank. Their renewals alone need more than the one core that they get at first.
func coldRanks(ctx context.Context, b *bench) {
	set := b.startReplicaSet(ctx)
	useAll := b.useOneCore(set[0].pid, set[1].pid, set[2].pid, set[0].etcd.pids[0])
	f := set.start(ctx, b, false)
	f.runUntil(func() bool { return time.Since(f.began) > b.starve })
	early := f.registered.Load()
	useAll()
	_, took := f.finish()
	f.outlastTTL()
	var shed float64
	for _, r := range set {
		shed += must(metric(r.address, "kvregistry_requests_shed_total"))
	}
	b.report(row{
		what: fmt.Sprintf("A cold fleet of %s separate ranks starts on 3 replicas, with one core for the first %v", count(len(f.members)),
			b.starve),
		got: fmt.Sprintf("%s registered by then; %s in all, %s requests shed, %s", count(early), took, count(shed), set.expiries(f)),
	})
}

// squeezedReplicas gives the replicas of a running fleet a third of the CPU that its renewals took.
func squeezedReplicas(ctx context.Context, b *bench) {
	set := b.startReplicaSet(ctx)
	f := set.start(ctx, b, true)
	f.finish()
	f.outlastTTL()
	b.progress.at("measuring what the replicas need")
	var before []time.Duration
	for _, r := range set {
		before = append(before, r.CPUTime())
	}
	retry.Sleep(ctx, 2*renewalInterval)
	mark, need := len(b.cleanups), 0.0
	for i, r := range set {
		own := float64(r.CPUTime()-before[i]) / float64(2*renewalInterval)
		need += own
		b.atEnd(r.Squeeze(own / 3))
	}
	b.progress.at("squeezing")
	retry.Sleep(ctx, b.starve)
	b.cleanUpTo(mark)
	released := time.Now()
	for i, r := range set {
		c, newcomer := b.connect(r.address), boot{engine: b.coldEngines() + i}
		check(shape{}.templates(b.secret)[0].register(ctx, c, newcomer))
		body, err := c.askUntilServed(ctx, r.get("/engines/"+newcomer.name()+"/workers"))
		check(err)
		check(newcomer.check(body, engineWorkers))
	}
	served := time.Since(released)
	f.outlastTTL()
	b.report(row{
		what: fmt.Sprintf("The replicas of %s nodes get a third of the %s cores that they use, for %v", count(len(f.members)), digits(need),
			b.starve),
		got: fmt.Sprintf("%s; each registers and looks up again after %s", set.expiries(f), span(served.Seconds())),
	})
}

// useOneCore confines this program, what it starts from now on and the given processes, until useAll or the measure's end.
func (b *bench) useOneCore(others ...pid) (useAll func()) {
	var all, one unix.CPUSet
	check(unix.SchedGetaffinity(0, &all))
	for cpu := 0; one.Count() == 0; cpu++ {
		if all.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	confine := func(cpus *unix.CPUSet) {
		for _, p := range slices.Concat(others, []pid{pid(os.Getpid())}) {
			threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", p)) // A process or a thread may have gone.
			for _, thread := range threads {
				_ = unix.SchedSetaffinity(must(strconv.Atoi(thread.Name())), cpus)
			}
		}
	}
	confine(&one)
	useAll = func() { confine(&all) }
	b.atEnd(useAll)
	return useAll
}
