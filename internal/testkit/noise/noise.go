// Package noise is a tenant that takes all it can get of a registry on loopback, by
// legitimate requests in its own namespace. It is for tests and benchmarks.
package noise

import (
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/internal/retry"
)

// Namespace is where all the noise is made.
const Namespace = "noisy"

const (
	path = "/v1/namespaces/" + Namespace
	// largePayload is that of the engines that crash, are hoarded, or are read slowly.
	largePayload = 5 << 20
	// refusedPause is the clients' own first backoff.
	refusedPause = 50 * time.Millisecond
)

// Load says how much of each kind of noise to make.
type Load struct {
	// Flood is how many small engines restart as fast as they can.
	Flood int
	// Crashing is how many engines of 5 MiB register and crash as fast as they can.
	Crashing int
	// Hoarded is how many more of that size try to register and stay.
	Hoarded int
	// SlowReaders each ask for a worker of 5 MiB, a large plan or a watch, and read nothing.
	SlowReaders int
	// Wide is the number of processes of an engine that starts again and again.
	Wide int
}

// Tenant makes the noise.
type Tenant struct {
	// URLs are the replicas'. The noise goes to all of them.
	URLs  []string
	Token string

	once    sync.Once
	http    *http.Client
	payload string
	mu      sync.Mutex
	replies map[int]int
}

// Replies counts the replies so far by status. Requests that got none count as 0.
func (t *Tenant) Replies() map[int]int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.replies)
}

// Run makes noise until ctx ends.
func (t *Tenant) Run(ctx context.Context, load Load) {
	t.once.Do(func() {
		t.http = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: load.Flood + load.Wide + 16}}
		t.payload, t.replies = base64.StdEncoding.EncodeToString(make([]byte, largePayload)), map[int]int{}
	})
	defer t.http.CloseIdleConnections()
	var running sync.WaitGroup
	defer running.Wait()
	repeat := func(times int, do func(i int)) {
		for i := range times {
			running.Go(func() {
				for ctx.Err() == nil {
					do(i)
				}
			})
		}
	}
	if load.SlowReaders > 0 {
		t.insist(ctx, 0, "large", Boot{Payload: t.payload})
		t.insist(ctx, 0, "wide-p", Boot{Spec: WideProducer})
		t.insist(ctx, 0, "wide-d", Boot{Spec: WideConsumer})
	}
	repeat(load.SlowReaders, func(i int) {
		routes := []string{"/engines/large/workers", "/watch", "/engines/large/workers", "/plan?producer=wide-p&consumer=wide-d"}
		if conn, err := Ask(new(net.Dialer), t.url(i), t.Token, path+routes[i%len(routes)]); err == nil {
			defer conn.Close()
		}
		retry.Sleep(ctx, 10*time.Second)
	})
	repeat(load.Flood, func(i int) { t.register(ctx, i, fmt.Sprint("flood-", i), Boot{}) })
	repeat(load.Crashing, func(i int) {
		if b := (Boot{Lease: uuid.NewString(), Payload: t.payload}); t.register(ctx, i, fmt.Sprint("crashing-", i), b) {
			t.send(ctx, i, http.MethodDelete, "/leases/"+b.Lease+"?reason=crashed", nil)
		}
	})
	repeat(min(load.Wide, 1), func(int) {
		var processes sync.WaitGroup
		id := uuid.NewString()
		for rank := range load.Wide {
			processes.Go(func() { t.insist(ctx, rank, "wide", Process(id, load.Wide, rank)) })
		}
		processes.Wait()
	})
	for i := range load.Hoarded {
		t.insist(ctx, i, fmt.Sprint("hoarded-", i), Boot{Payload: t.payload})
	}
}

func (t *Tenant) url(i int) string { return t.URLs[i%len(t.URLs)] }

func (t *Tenant) insist(ctx context.Context, replica int, name string, b Boot) {
	b.Lease = uuid.NewString()
	for done := false; !done && ctx.Err() == nil; {
		done = t.register(ctx, replica, name, b)
	}
}

func (t *Tenant) register(ctx context.Context, replica int, name string, b Boot) bool {
	return t.send(ctx, replica, http.MethodPut, "/engines/"+name, b.Body())
}

func (t *Tenant) send(ctx context.Context, replica int, method, route string, body io.Reader) (ok bool) {
	req, _ := http.NewRequestWithContext(ctx, method, t.url(replica)+path+route, body) // The URL is our own.
	req.Header.Set("Authorization", "Bearer "+t.Token)
	status := 0
	if resp, err := t.http.Do(req); err == nil {
		_, _ = io.Copy(io.Discard, resp.Body)
		_ = resp.Body.Close()
		status = resp.StatusCode
	}
	if ctx.Err() != nil {
		return false
	}
	t.mu.Lock()
	t.replies[status]++
	t.mu.Unlock()
	if status/100 != 2 {
		retry.Sleep(ctx, refusedPause)
	}
	return status/100 == 2
}

// Ask sends a GET, and leaves the reply unread on a connection whose own end takes next to nothing of it.
func Ask(dialer *net.Dialer, url, token, route string) (net.Conn, error) {
	conn, err := dialer.Dial("tcp", strings.TrimPrefix(url, "http://"))
	if err != nil {
		return nil, err
	}
	_ = conn.(*net.TCPConn).SetReadBuffer(4 << 10)
	if _, err := fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer %s\r\n\r\n", route, token); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}
