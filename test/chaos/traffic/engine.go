package traffic

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/test/chaos/history"
)

// slot is one engine name, and the boots that follow each other under it.
type slot struct {
	*Traffic
	index  int
	name   string
	random *rand.Rand
	// boot is the latest number. Readers pin it.
	boot  atomic.Int64
	ranks [history.Ranks]*process
}

// process is a stand-in for one rank: a real registration, in a goroutine.
type process struct {
	*client.Registration
	stamp history.Stamp
	lease string
}

// run is called with the gate held, so that the first survey finds a first boot.
func (s *slot) run(steady bool) {
	s.startBoot()
	s.gate.RUnlock()
	actions := []func(){
		s.killAndRestart, s.killAndRestart, s.takeOver, s.takeOver, s.takeOver, s.stopAndRestart, s.crashAndRestart,
		s.evictAndRestart, s.registerMemory, s.registerMemory, s.registerMemory, s.replaceProcess, s.drainAwhile,
	}
	for !steady && retry.Sleep(s.ctx, time.Duration(s.random.IntN(800))*time.Millisecond) {
		s.gate.RLock()
		actions[s.random.IntN(len(actions))]()
		s.gate.RUnlock()
	}
}

func (s *slot) registration(stamp history.Stamp, lease string) engine.Registration {
	return engine.Registration{
		BootID: bootID(s.index, stamp.Boot), Lease: lease, TTLSeconds: int(history.TTL.Seconds()),
		Spec:    engine.Spec{Role: engine.Prefill, Model: engine.Model{Name: "stand-in"}, Parallel: engine.Parallel{TP: history.Ranks}},
		Workers: []engine.Worker{worker(s.name, stamp)},
	}
}

func (s *slot) startProcess(stamp history.Stamp) {
	p := &process{stamp: stamp, lease: uuid.NewString()}
	owner := history.Op{Engine: s.name, Boot: stamp.Boot, Rank: stamp.Rank}
	s.owners.Store(p.lease, owner)
	c := connect(s.recorderURLs(s.random.IntN(len(s.replicas)))...)
	var err error
	p.Registration, err = c.RegisterInBackground(s.name, s.registration(stamp, p.lease))
	if err != nil {
		panic(err) // The registration is the harness's own.
	}
	s.ranks[stamp.Rank] = p
	s.processes.Add(1)
	s.running.Go(func() {
		select {
		case <-p.Done():
		case <-s.ctx.Done():
		}
		p.Abandon()
		if !errors.Is(p.Err(), client.ErrClosed) {
			owner.Kind = history.Exit
			owner.Code, owner.Seen = observeRefusal(p.Err())
			s.log.Add(owner)
		}
		c.Close()
		s.processes.Add(-1)
	})
}

func (s *slot) startBoot() {
	number := int(s.boot.Add(1))
	for rank := range history.Ranks {
		s.startProcess(history.Stamp{Boot: number, Rank: rank, Epoch: 1})
	}
	for _, p := range s.ranks {
		_ = p.Wait(s.ctx) // A refusal is recorded as an exit.
	}
}

// retire returns the number of the boot that is about to end.
func (s *slot) retire() int {
	number := int(s.boot.Load())
	s.log.Add(history.Op{Kind: history.Retire, Engine: s.name, Boot: number})
	return number
}

func (s *slot) killAndRestart() {
	s.retire()
	for _, p := range s.ranks {
		p.Abandon()
	}
	s.startBoot()
}

func (s *slot) stopAndRestart() {
	s.retire()
	for _, p := range s.ranks {
		_ = p.Close(s.ctx) // The recorder records the outcome, here and below.
	}
	s.startBoot()
}

// crashAndRestart leaves the other rank to find out.
func (s *slot) crashAndRestart() {
	s.retire()
	_ = s.ranks[0].CloseCrashed(s.ctx)
	s.startBoot()
}

func (s *slot) evictAndRestart() {
	s.operate(history.Evict, s.retire(), s.anyReplica())
	s.startBoot()
}

// takeOver starts a boot while the old one lives on, and writes for the old one
// on other replicas both during the takeover and after it.
func (s *slot) takeOver() {
	old, number, operator := s.ranks, s.retire(), s.anyReplica()
	generation := old[1].Status().Engine.Generation
	var racing sync.WaitGroup
	racing.Go(func() { s.raiseEpoch(old[0]) })
	racing.Go(func() {
		// Back to back, so that a write for the old boot is in flight when the new one commits.
		for range 10 {
			if !s.operate(history.Drain, number, operator) || !s.operate(history.Undrain, number, operator) {
				return
			}
		}
	})
	s.startBoot()
	superseded := s.registration(old[1].stamp, old[1].lease)
	superseded.Generation, superseded.Seq = generation, 1<<20
	for _, r := range s.replicas {
		racing.Go(func() {
			s.operate(history.Drain, number, r)
			s.read(r, s.name, summary, "")
		})
		racing.Go(func() {
			s.read(r, s.name, lookup, "")
			ctx, cancel := context.WithTimeout(s.ctx, time.Second)
			defer cancel()
			_, _ = r.recorded.Publish(ctx, s.name, &superseded)
			_, _ = r.recorded.Renew(s.ctx, superseded.Lease)
		})
	}
	racing.Wait()
}

func (s *slot) registerMemory() { s.raiseEpoch(s.ranks[s.random.IntN(history.Ranks)]) }

func (s *slot) raiseEpoch(p *process) {
	p.stamp.Epoch++
	_ = p.SetWorkers(s.ctx, []engine.Worker{worker(s.name, p.stamp)})
}

// replaceProcess kills one rank. Its successor must wait for the lease to lapse.
func (s *slot) replaceProcess() {
	dead := s.ranks[1]
	dead.Abandon()
	dead.stamp.Epoch++
	s.startProcess(dead.stamp)
	_ = s.ranks[1].Wait(s.ctx)
}

func (s *slot) drainAwhile() {
	number := int(s.boot.Load())
	s.operate(history.Drain, number, s.anyReplica())
	retry.Sleep(s.ctx, 200*time.Millisecond)
	s.operate(history.Undrain, number, s.anyReplica())
}

func (s *slot) anyReplica() replica { return s.replicas[s.random.IntN(len(s.replicas))] }

func (s *slot) operate(kind history.Kind, number int, r replica) (done bool) {
	op, id := history.Op{Kind: kind, Engine: s.name, Via: r.name, Boot: number, Call: s.log.Now()}, bootID(s.index, number)
	var err error
	switch kind {
	case history.Evict:
		err = r.direct.Evict(s.ctx, s.name, id)
	case history.Drain:
		_, err = r.direct.Drain(s.ctx, s.name, engine.DrainRequest{BootID: id})
	default:
		_, err = r.direct.Undrain(s.ctx, s.name, id)
	}
	if err != nil {
		op.Code, op.Seen = observeRefusal(err)
	}
	s.log.Add(op)
	return err == nil
}
