package demo

import (
	"fmt"
	"math/rand/v2"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/specfile"
)

// standIn describes an engine that has no model and no memory. Its host is in a
// range that is reserved for documentation, and nothing dials it.
type standIn struct {
	name      string
	role      engine.Role
	connector engine.Connector
	model     engine.Model
	parallel  engine.Parallel
	host      int
	ttl       int
	// absent is the number of ranks, at the end, that never register.
	absent int
}

// boot makes a new boot: the same host and ports, and other addresses.
func (s standIn) boot() specfile.File {
	host, bootID := fmt.Sprintf("192.0.2.%d", s.host), uuid.NewString()
	r := engine.Registration{BootID: bootID, Lease: uuid.NewString(), TTLSeconds: s.ttl, Spec: engine.Spec{
		Role: s.role, Connector: s.connector, Model: s.model, Parallel: s.parallel.WithDefaults(),
		Endpoint: "http://" + host + ":8000",
		KV:       engine.KV{DType: "bfloat16", BlockSize: 16},
		Labels:   map[string]string{"zone": string(rune('a' + s.host%2)), "stand-in": "true"},
	}}
	if s.connector == engine.SGLang && s.role.Produces() {
		r.Bootstrap = &engine.HostPort{Host: host, Port: 8998}
	}
	for i := range r.Parallel.Size() - s.absent {
		rank, base := r.Parallel.RankAt(i), engine.Address(0x7f00<<32+rand.Uint64N(1<<18)<<21)
		r.Workers = append(r.Workers, engine.Worker{
			Rank: rank, Host: host, Ports: map[string]int{"side_channel": 5600 + i},
			EngineID:    fmt.Sprintf("%s-%.8s_dp%d", s.name, bootID, rank.DP),
			KVBaseAddrs: []engine.Address{base, base + 1<<30}, BlockLens: []int64{32768, 32768},
		})
	}
	return specfile.File{Name: s.name, Registration: r}
}

func qwen(revision string) engine.Model {
	return engine.Model{Name: "Qwen/Qwen3-8B", Revision: revision, Layers: 36, KVHeads: 8}
}

func nixl(name string, role engine.Role, model engine.Model, tp, host int) standIn {
	return standIn{name: name, role: role, connector: engine.NIXL, model: model, parallel: engine.Parallel{TP: tp}, host: host, ttl: 5}
}
