package agent

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// portTimeout is all that the look at the endpoint's port can add to an engine's start.
const portTimeout = 200 * time.Millisecond

// portOwner is another boot that still serves on the endpoint where our engine is to listen. Its
// health would pass for our engine's, and our start will likely fail, so we take nothing from it.
type portOwner struct {
	client  *client.Client
	address string
	bootID  string
	// name is empty until the registry has said whose the endpoint is.
	name string
}

// findPortOwner must run before the engine starts. It returns nil if nothing listens on the endpoint.
func findPortOwner(c *client.Client, config *Config, bootID string) *portOwner {
	at, ok := config.Spec.EndpointAddress()
	if !ok || config.HealthURL == "" {
		return nil
	}
	o := &portOwner{client: c, address: net.JoinHostPort(at.Host, strconv.Itoa(at.Port)), bootID: bootID}
	if dial(context.Background(), o.address, portTimeout) != nil {
		return nil
	}
	return o
}

// dial reports whether something listens at address.
func dial(ctx context.Context, address string, timeout time.Duration) error {
	conn, err := (&net.Dialer{Timeout: timeout}).DialContext(ctx, "tcp", address)
	if err == nil {
		_ = conn.Close()
	}
	return err
}

// check returns nil once the endpoint is free. A listener that no live boot
// claims does not count, as it may be a proxy in front of our engine.
func (o *portOwner) check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	var found []engine.Summary
	if o.name == "" {
		list, _, err := o.client.List(ctx, client.ListQuery{Address: o.address})
		if err != nil {
			return fmt.Errorf("something listens on %s, and the registry does not say what: %w", o.address, err)
		}
		found = list.Engines
	} else if e, _, err := o.client.Cached().Get(ctx, o.name); err == nil {
		found = append(found, *e)
	} else if engine.CodeOf(err) != engine.CodeNotFound {
		return o.stillServes()
	}
	i := slices.IndexFunc(found, func(e engine.Summary) bool {
		return e.BootID != o.bootID && (e.State == engine.Ready || e.State == engine.Draining)
	})
	if i < 0 {
		return nil
	}
	o.name = found[i].Name
	return o.stillServes()
}

func (o *portOwner) stillServes() error {
	return fmt.Errorf("%s still serves on %s: stop it, or give this engine another port", o.name, o.address)
}
