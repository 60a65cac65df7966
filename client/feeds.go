package client

import (
	"context"
	"net/http"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

// feedTimeout bounds one attempt to keep a feed's lease, so that a server that hangs leaves time for the next.
const feedTimeout = 3 * time.Second

// Feeds lists the feeds, each with its last report.
func (c *Client) Feeds(ctx context.Context) (*engine.Feeds, Freshness, error) {
	return decode[engine.Feeds](c.do(ctx, c.read(c.path("/feeds"), nil)))
}

// ReportFeed stores a feed's report under its lease, which is a UUID that only this feed knows. It also renews the lease.
func (c *Client) ReportFeed(ctx context.Context, lease string, report *engine.FeedReport) (*engine.Feed, error) {
	return decodeValue[engine.Feed](c.do(ctx, c.onFeedLease(http.MethodPut, lease, "", report)))
}

// RenewFeed renews a feed's lease once. engine.CodeLeaseNotFound means "report again".
func (c *Client) RenewFeed(ctx context.Context, lease string) error {
	return c.do(ctx, c.onFeedLease(http.MethodPost, lease, "/renew", nil)).err
}

// ReleaseFeed says that a feed stops on purpose, and removes its report.
func (c *Client) ReleaseFeed(ctx context.Context, lease string) error {
	req := c.onFeedLease(http.MethodDelete, lease, "", nil)
	req.hedgeAfter = readHedgeDelay / 4 // The process is about to exit.
	return c.do(ctx, req).err
}

// ForgetFeed removes a feed by its ID, which ends the finding of a lost one. It needs an admin token.
func (c *Client) ForgetFeed(ctx context.Context, id string) error {
	if err := engine.CheckFeedID(id); err != nil {
		return err
	}
	return c.do(ctx, c.write(http.MethodDelete, c.path("/feeds/"+id), nil)).err
}

func (c *Client) onFeedLease(method, lease, rest string, body any) request {
	lease, err := engine.ParseUUID("lease", lease)
	if err != nil {
		return request{err: err}
	}
	req := c.write(method, c.path("/feed-leases/"+lease+rest), body)
	req.timeout = min(req.timeout, feedTimeout)
	return req
}
