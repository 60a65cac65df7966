package noise

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/google/uuid"
)

// Two specs whose plan has the most links that a reply can have.
const (
	WideProducer = wide + `"role":"prefill","parallel":{"tp":256,"dcp":256}`
	WideConsumer = wide + `"role":"decode","parallel":{"tp":256}`

	wide = `"connector":"nixl","features":["unequal_dcp"],"model":{"name":"m","layers":64,"kv_heads":1,"mla":true},`
)

// Boot is a registration of one worker, which is written out without the cost of an encoder.
// Its zero value is a new boot of a small engine.
type Boot struct {
	ID, Lease string
	// Spec and Rank are members of JSON objects, and Payload is base64.
	Spec, Rank, Payload string
	// Host is the worker's.
	Host string
}

// Process is one of the processes of an engine that has eight ranks on each host.
func Process(bootID string, processes, rank int) Boot {
	return Boot{
		ID: bootID, Rank: fmt.Sprintf(`"dp":%d,"tp":%d`, rank/8, rank%8), Host: fmt.Sprintf("node-%d.example", rank/8),
		Spec: fmt.Sprintf(`"role":"prefill","model":{"name":"m"},"parallel":{"dp":%d,"tp":8}`, processes/8),
	}
}

// Body returns the registration as JSON.
func (b Boot) Body() io.Reader {
	start := fmt.Sprintf(`{"boot_id":%q,"lease":%q,"ttl_seconds":300,%s,"workers":[{"rank":{%s},"host":%q,"ports":{"rpc":1024},"payload":"`,
		cmp.Or(b.ID, uuid.NewString()), cmp.Or(b.Lease, uuid.NewString()), cmp.Or(b.Spec, `"role":"prefill","model":{"name":"m"}`), b.Rank,
		cmp.Or(b.Host, "node.example"))
	if b.Payload == "" {
		return strings.NewReader(start + `"}]}`)
	}
	return io.MultiReader(strings.NewReader(start), strings.NewReader(b.Payload), strings.NewReader(`"}]}`))
}
