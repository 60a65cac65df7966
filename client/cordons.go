package client

import (
	"context"
	"net/http"
	"net/url"

	"github.com/kvregistry/kvregistry/engine"
)

// Cordon takes every engine on a host out of routing, now and later, until Uncordon.
func (c *Client) Cordon(ctx context.Context, host string, req engine.CordonRequest) (*engine.Cordon, error) {
	return decodeValue[engine.Cordon](c.do(ctx, c.writeCordon(http.MethodPut, host, req)))
}

// Uncordon lifts a host's cordon. Having none is no error.
func (c *Client) Uncordon(ctx context.Context, host string) error {
	return c.do(ctx, c.writeCordon(http.MethodDelete, host, nil)).err
}

// Cordons lists the cordons, by host.
func (c *Client) Cordons(ctx context.Context) (*engine.Cordons, Freshness, error) {
	return decode[engine.Cordons](c.do(ctx, c.read(c.path("/cordons"), nil)))
}

func (c *Client) writeCordon(method, host string, body any) request {
	host, err := engine.ParseHost("the host", host)
	if err != nil {
		return request{err: err}
	}
	return c.write(method, c.path("/cordons/"+url.PathEscape(host)), body)
}
