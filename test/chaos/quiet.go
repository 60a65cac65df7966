package chaos

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
	"github.com/kvregistry/kvregistry/test/chaos/validate"
)

// quietTenant works in a namespace of its own, and notes every refusal and expiry that it meets.
// Each of its clients has one replica, so that no failover hides a refusal.
type quietTenant struct {
	clients    []*client.Client
	requests   int
	violations []validate.Violation
}

func newQuietTenant(urls []string) (*quietTenant, error) {
	q := &quietTenant{}
	for _, url := range urls {
		c, err := client.New(client.Options{Servers: []string{url}, Namespace: quietNamespace})
		if err != nil {
			return nil, err
		}
		q.clients = append(q.clients, c)
	}
	return q, nil
}

func (q *quietTenant) close() {
	for _, c := range q.clients {
		c.Close()
	}
}

// ask makes one request, of the next replica in turn.
func (q *quietTenant) ask(what string, request func(*client.Client) error) (ok bool) {
	q.requests++
	err := request(q.clients[q.requests%len(q.clients)])
	if err != nil {
		q.violations = append(q.violations, validate.Violation{Breach: validate.QuietTenantHurt, Evidence: fmt.Sprintf("%s: %v", what, err)})
	}
	return err == nil
}

// work goes through the lives of engines for the given time.
func (q *quietTenant) work(ctx context.Context, length time.Duration) {
	for end := time.Now().Add(length); time.Now().Before(end) && retry.Sleep(ctx, 50*time.Millisecond); {
		q.start(ctx, "restarting")
		if boot := q.start(ctx, "restarting"); boot != nil {
			q.end(ctx, "restarting", boot)
		}
	}
}

// start registers a new boot, and registers it again with its generation, which another replica's clock has given.
func (q *quietTenant) start(ctx context.Context, name string) *engine.Registration {
	boot := &engine.Registration{
		BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: engine.MaxTTL, Spec: engine.Spec{Role: engine.Both, Model: engine.Model{Name: "unfed"}},
		Workers: []engine.Worker{{Host: "node.example", Ports: map[string]int{"rpc": 1024}, Payload: make([]byte, 4<<10)}},
	}
	publish := func(c *client.Client) error {
		boot.Seq++
		registered, err := c.Publish(ctx, name, boot)
		if err == nil {
			boot.Generation = registered.Engine.Generation
		}
		return err
	}
	if !q.ask("a takeover", publish) || !q.ask("a registration with the generation", publish) {
		return nil
	}
	return boot
}

// end does what must work even on a full disk.
func (q *quietTenant) end(ctx context.Context, name string, boot *engine.Registration) {
	q.ask("a renewal", func(c *client.Client) error { _, err := c.Renew(ctx, boot.Lease); return err })
	q.ask("a lookup", func(c *client.Client) error {
		_, _, err := c.Lookup(ctx, client.LookupQuery{Name: name, Conditions: client.Conditions{BootID: boot.BootID}})
		return err
	})
	q.ask("a drain", func(c *client.Client) error { _, err := c.Drain(ctx, name, engine.DrainRequest{}); return err })
	q.ask("a crash report", func(c *client.Client) error { return c.Release(ctx, boot.Lease, engine.ReasonCrashed) })
}

// watch returns the changes that take a fed engine out of ready, once stop is called.
func (q *quietTenant) watch(ctx context.Context) (stop func(), err error) {
	var lost []validate.Violation
	table := q.clients[0].NewTable(client.TableOptions{OnChange: func(s engine.Summary) {
		if strings.HasPrefix(s.Name, "fed-") && s.State != engine.Ready {
			lost = append(lost, validate.Violation{Breach: validate.QuietTenantHurt, Evidence: fmt.Sprintf("%s became %s (%s)", s.Name, s.State, s.Reason)})
		}
	}})
	return func() { table.Close(); q.violations = append(q.violations, lost...) }, table.Wait(ctx)
}
