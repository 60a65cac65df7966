package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	// workerBytes is the JSON of one worker, to within three bytes.
	workerBytes = 4 << 10
	// engineWorkers is the size of the usual engine.
	engineWorkers = 8
	layers        = 80
	firstPort     = 5600
	// longestTurns keeps a measure within the lease of an engine that is never renewed.
	longestTurns = 25 * time.Second

	// The holes in a template, each as wide as the hex number that fills it.
	engineHole = "~~~~~~~~"
	bootHole   = "^^^^"
)

// boot is the nth life of a numbered engine. Its name and ids follow from the
// two numbers, so a reply can be checked without a table.
type boot struct{ engine, life int }

func (b boot) name() string { return fmt.Sprintf("engine-%08x", b.engine) }

func (b boot) id() string { return bootID(fmt.Sprintf("%08x-%04x", b.engine, b.life)) }

func (b boot) lease(part int) string {
	return leaseID(fmt.Sprintf("%08x-%04x", b.engine, b.life), part)
}

func bootID(prefix string) string { return prefix + "-4000-8000-000000000000" }

func leaseID(prefix string, part int) string { return fmt.Sprintf("%s-4000-9000-%012x", prefix, part) }

// bootIn reads the first boot id in some JSON.
func bootIn(body []byte) (b boot, ok bool) {
	_, id, _ := bytes.Cut(body, []byte(`"boot_id":"`))
	if len(id) < len("00000000-0000") {
		return b, false
	}
	number, err := strconv.ParseUint(string(id[:8]), 16, 31)
	life, lifeErr := strconv.ParseUint(string(id[9:13]), 16, 16)
	return boot{int(number), int(life)}, err == nil && lifeErr == nil
}

// check says whether body is a whole reply with so many workers, from this boot or a later one.
func (b boot) check(body []byte, workers int) error {
	if !bytes.HasSuffix(body, []byte("]}\n")) {
		return fmt.Errorf("wrong answer: it breaks off after %d bytes: %.200s", len(body), body)
	}
	return b.checkWorkers(body, workers)
}

// checkWorkers is check for a part of a reply.
func (b boot) checkWorkers(body []byte, workers int) error {
	if got, ok := bootIn(body); !ok || got.engine != b.engine || got.life < b.life {
		return fmt.Errorf("wrong answer: want boot %s or a later one, got %.200s", b.id(), body)
	}
	if len(body) < workers*(workerBytes-3) {
		return fmt.Errorf("wrong answer: %d bytes are not %d workers of %s", len(body), workers, b.name())
	}
	return nil
}

// shape describes the engines of a measure. Zero fields mean a prefill engine of
// 8 workers of 4 KiB under one lease, which outlasts the measure unrenewed.
type shape struct {
	role           engine.Role
	parallel       engine.Parallel
	leasePerWorker bool
	ttl            int
	// portsOnly workers hold what SGLang's bootstrap server does: a host and a port.
	portsOnly bool
}

// template is one lease's registration, encoded once for all engines and boots.
type template struct {
	request        []byte
	engines, lives []int
}

// templates returns a template for each lease of an engine.
func (s shape) templates(secret string) (templates []*template) {
	r := engine.Registration{BootID: bootID(engineHole + "-" + bootHole), TTLSeconds: cmp.Or(s.ttl, engine.MaxTTL), Spec: engine.Spec{
		Role: cmp.Or(s.role, engine.Prefill), Endpoint: "http://engine-" + engineHole + ".example:8000",
		Model:    engine.Model{Name: "llama-3-70b", Layers: layers, KVHeads: 16},
		KV:       engine.KV{DType: "bfloat16", BlockSize: 16},
		Parallel: engine.Parallel{TP: engineWorkers},
	}}
	if s.parallel.TP != 0 {
		r.Parallel = s.parallel
	}
	layout := r.Parallel.WithDefaults()
	for i := range layout.Size() {
		r.Workers = append(r.Workers, s.worker(layout.RankAt(i)))
		if s.leasePerWorker || i == layout.Size()-1 {
			r.Lease = leaseID(engineHole+"-"+bootHole, len(templates))
			put := request(http.MethodPut, namespacePath+"/engines/engine-"+engineHole, secret, encode(r))
			templates = append(templates, &template{put, offsets(put, engineHole), offsets(put, bootHole)})
			r.Workers = nil
		}
	}
	return templates
}

func (s shape) worker(rank engine.Rank) engine.Worker {
	w := engine.Worker{
		Rank: rank, Host: fmt.Sprintf("192.0.2.%d", 1+rank.DP%254), Ports: map[string]int{"side_channel": firstPort + rank.TP},
		EngineID: fmt.Sprintf("%s-%s-dp%d", engineHole, bootHole, rank.DP),
	}
	if s.portsOnly {
		return w
	}
	for layer := range layers {
		w.KVBaseAddrs = append(w.KVBaseAddrs, engine.Address(0x7f3a00000000+uint64(layer)<<30))
		w.BlockLens = append(w.BlockLens, 32768)
	}
	w.Payload = make([]byte, (workerBytes-len(encode(w))-len(`,"payload":""`))/4*3)
	_, _ = rand.NewChaCha8([32]byte{byte(rank.TP)}).Read(w.Payload)
	return w
}

// encode is for values of this program's own making, which cannot fail.
func encode(v any) []byte {
	data, _ := json.Marshal(v)
	return data
}

func offsets(text []byte, hole string) (found []int) {
	for at := 0; ; at += len(hole) {
		i := bytes.Index(text[at:], []byte(hole))
		if i < 0 {
			return found
		}
		at += i
		found = append(found, at)
	}
}

// fill returns the boot's request, in buffer if it fits.
func (t *template) fill(buffer []byte, b boot) []byte {
	buffer = append(buffer[:0], t.request...)
	number, life := fmt.Sprintf("%08x", b.engine), fmt.Sprintf("%04x", b.life)
	for _, at := range t.engines {
		copy(buffer[at:], number)
	}
	for _, at := range t.lives {
		copy(buffer[at:], life)
	}
	return buffer
}

// register waits out an overloaded server, as clients do.
func (t *template) register(ctx context.Context, c *conn, b boot) error {
	body, err := c.askUntilServed(ctx, t.fill(nil, b))
	if err != nil {
		return fmt.Errorf("registering %s: %w", b.name(), err)
	}
	if got, _ := bootIn(body); got != b {
		return fmt.Errorf("wrong answer: registered boot %s, got %.200s", b.id(), body)
	}
	return nil
}

// populate registers the first boots of engines 0 to n-1, of the usual shape.
func (b *bench) populate(ctx context.Context, r *registry, n int) {
	b.progress.at("registering %d engines", n)
	t := shape{}.templates(b.secret)[0]
	b.forEach(ctx, r.address, n, func(c *conn, i int) error { return t.register(ctx, c, boot{engine: i}) })
}

// populateLightly registers engines from one number up to another, whose eight workers have only hosts and ports.
func (b *bench) populateLightly(ctx context.Context, r *registry, from, to int) {
	b.progress.at("registering %d engines", to-from)
	t := shape{portsOnly: true}.templates(b.secret)[0]
	b.forEach(ctx, r.address, to-from, func(c *conn, i int) error { return t.register(ctx, c, boot{engine: from + i}) })
}

// forEach shares n jobs among some connections.
func (b *bench) forEach(ctx context.Context, address string, n int, job func(c *conn, i int) error) {
	var next atomic.Int64
	group, ctx := errgroup.WithContext(ctx)
	for range b.connections {
		group.Go(func() (err error) {
			c := &conn{address: address}
			defer c.close()
			for err == nil && ctx.Err() == nil {
				i := int(next.Add(1)) - 1
				if i >= n {
					return nil
				}
				err = job(c, i)
			}
			return err
		})
	}
	check(group.Wait())
}

// relabel turns a reply about the engine's first boot into one about this boot.
func (b boot) relabel(first []byte) []byte {
	return bytes.Replace(first, []byte(boot{engine: b.engine}.id()), []byte(b.id()), 1)
}
