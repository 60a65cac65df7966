//go:build interop

package interop

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
)

const (
	loadClients = 4
	loadPause   = 20 * time.Millisecond
)

// load is a few clients that each send one request after another.
type load struct {
	sent, failed atomic.Int64
	example      atomic.Value
}

// underLoad runs the action with a load on the router, and returns the counts.
func underLoad(router string, action func(*load)) (l *load) {
	l = &load{}
	var (
		done    atomic.Bool
		clients sync.WaitGroup
	)
	defer clients.Wait()
	defer done.Store(true)
	for range loadClients {
		clients.Go(func() {
			for ; !done.Load(); time.Sleep(loadPause) {
				if err := complete(router); err != nil {
					l.failed.Add(1)
					l.example.Store(err.Error())
				}
				l.sent.Add(1)
			}
		})
	}
	action(l)
	return l
}

func sendCompletion(router string) (status int, reply string) {
	body := object{"model": enginetest.Model, "prompt": "hello", "max_tokens": 8}
	return testkit.Send(context.Background(), http.MethodPost, router+"/v1/completions", body)
}

// complete succeeds only on the answer of a decoder, which has checked its leg.
func complete(router string) error {
	status, reply := sendCompletion(router)
	if status != http.StatusOK || !strings.Contains(reply, `"decode"`) {
		return fmt.Errorf("%d %.300s", status, reply)
	}
	return nil
}

// more waits for n further requests.
func (l *load) more(n int64) {
	for goal := l.sent.Load() + n; l.sent.Load() < goal; {
		time.Sleep(loadPause)
	}
}
