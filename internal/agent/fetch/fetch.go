// Package fetch makes the agent's requests to an engine's own servers.
package fetch

import (
	"context"
	"io"
	"net/http"
)

// maxReplyBytes has room for the metrics of an engine with many DP ranks.
const maxReplyBytes = 16 << 20

// Get returns the status and the body of an HTTP GET. It sends the API key, unless that is empty.
func Get(ctx context.Context, client *http.Client, url, apiKey string) (status int, body []byte, err error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return 0, nil, err
	}
	if apiKey != "" {
		req.Header.Set("Authorization", "Bearer "+apiKey)
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0, nil, err
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(io.LimitReader(resp.Body, maxReplyBytes))
	return resp.StatusCode, body, err
}
