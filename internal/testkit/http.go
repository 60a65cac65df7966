package testkit

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
)

// direct uses no proxy from the environment.
var direct = &http.Client{Timeout: WaitTimeout, Transport: &http.Transport{MaxIdleConnsPerHost: 8}}

// Send makes one request, with body as JSON unless it is nil. When nothing
// answers, it returns status 0 and the cause.
func Send(ctx context.Context, method, url string, body any) (status int, reply string) {
	var encoded []byte
	if body != nil {
		encoded, _ = json.Marshal(body) // The server refuses what could not be encoded.
	}
	req, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(encoded))
	if err != nil {
		return 0, err.Error()
	}
	req.Header.Set("Content-Type", "application/json")
	req.Close = method == http.MethodGet // A probe must reach the process that listens now.
	resp, err := direct.Do(req)
	if err != nil {
		return 0, err.Error()
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if err != nil {
		return 0, err.Error()
	}
	return resp.StatusCode, string(text)
}

// Get returns the body, or an error unless the status is 200.
func Get(ctx context.Context, url string) (string, error) {
	status, reply := Send(ctx, http.MethodGet, url, nil)
	if status != http.StatusOK {
		return "", fmt.Errorf("GET %s: %d %.300s", url, status, reply)
	}
	return reply, nil
}
