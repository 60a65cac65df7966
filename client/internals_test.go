package client

import "time"

// SetSilence shortens how long a watch may say nothing.
func (c *Client) SetSilence(d time.Duration) { c.silence = d }
