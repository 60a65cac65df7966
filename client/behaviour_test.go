package client_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/plan"
)

// behaviour is testdata/clients.json, which testdata/README.md describes.
type behaviour struct {
	Replies map[string]struct {
		Status, Stale int
		Code          string
		After         float64
	}
	Lookups []struct {
		Replicas [][]string
		Wait     int
		Answer   string
	}
	Watches []struct {
		Reply     string
		FailsOver bool `json:"fails_over"`
	}
	Registrations []struct {
		Reply string
		Ends  bool
	}
	Tables []struct {
		Events           []string
		Breaks           bool
		Unknown, Expired engine.Code
	}
}

// standIn is a replica that gives the named replies in order, with an engine that has its index as its version.
// It answers every renewal with lease_not_found.
func (b *behaviour) standIn(t *testing.T, index int, replies ...string) (url string, asked *atomic.Int64) {
	asked = new(atomic.Int64)
	return serveStandIn(t, func(w http.ResponseWriter, r *http.Request) {
		reply := b.Replies["not_found"]
		reply.Code = string(engine.CodeLeaseNotFound)
		if !strings.HasSuffix(r.URL.Path, "/renew") {
			reply = b.Replies[replies[min(int(asked.Add(1)), len(replies))-1]]
		}
		time.Sleep(time.Duration(reply.After * float64(time.Second)))
		body, kind := "a proxy speaks", "text/plain"
		if reply.Code != "" {
			body, kind = fmt.Sprintf(`{"code":%q,"detail":"scripted"}`, reply.Code), "application/problem+json"
		} else if reply.Status == http.StatusOK {
			body, kind = fmt.Sprintf(`{"engine":{"version":"%d"},"ttl_seconds":2}`, index), "application/json"
		}
		if reply.Stale > 0 {
			w.Header().Set(engine.HeaderStale, fmt.Sprint(reply.Stale))
		}
		w.Header().Set("Content-Type", kind)
		w.WriteHeader(reply.Status)
		fmt.Fprint(w, body)
	}), asked
}

// streaming is a replica whose snapshots have one engine, which has expired. If it breaks, it does not come back.
func streaming(t *testing.T, events []string, breaks bool) string {
	var watches atomic.Int64
	return serveStandIn(t, func(w http.ResponseWriter, r *http.Request) {
		if watches.Add(1) > 1 && breaks {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		w.Header().Set("Content-Type", "text/event-stream")
		for _, event := range events {
			fmt.Fprintf(w, "event: snapshot\ndata: {\"engines\":[{\"name\":\"expired\",\"state\":\"down\",\"reason\":\"expired\"}],\"settled\":%t}\n\n", event == "settled")
		}
		if !breaks {
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		}
	})
}

func serveStandIn(t *testing.T, handle http.HandlerFunc) string {
	server := httptest.NewServer(handle)
	t.Cleanup(server.Close)
	return server.URL
}

func TestBehaviourFollowsTheSharedTable(t *testing.T) {
	t.Parallel()
	var b behaviour
	testkit.Check(t, json.Unmarshal([]byte(testkit.ReadFile(t, "../testdata/clients.json")), &b))
	run := func(kind string, c any, test func(t *testing.T)) {
		t.Run(fmt.Sprint(kind, c), func(t *testing.T) { t.Parallel(); test(t) })
	}
	for _, c := range b.Lookups {
		run("lookup", c, func(t *testing.T) {
			var urls []string
			for i, replies := range c.Replicas {
				url, _ := b.standIn(t, i, replies...)
				urls = append(urls, url)
			}
			found, _, err := connect(t, urls...).Lookup(t.Context(), client.LookupQuery{Name: "p", Conditions: client.Conditions{Wait: time.Duration(c.Wait) * time.Second}})
			answer := string(engine.CodeOf(err))
			if err == nil {
				answer = found.Engine.Version
			}
			equal(t, "the answer", answer, c.Answer)
		})
	}
	for _, c := range b.Watches {
		run("watch", c, func(t *testing.T) {
			first, _ := b.standIn(t, 0, c.Reply)
			for _, err := range connect(t, first, streaming(t, []string{"settled"}, false)).Watch(t.Context(), client.Filter{}) {
				equal(t, "whether it failed over", err == nil, c.FailsOver)
				break
			}
		})
	}
	for _, c := range b.Registrations {
		run("registration", c, func(t *testing.T) {
			url, asked := b.standIn(t, 0, "ok", c.Reply, "ok")
			boot := newBoot(engine.Prefill, 1, 1)
			boot.TTLSeconds = engine.MinTTL
			reg := must(connect(t, url).RegisterInBackground("p", boot))(t)
			defer reg.Abandon()
			testkit.Eventually(t, "it has ended or returned", func() bool { return reg.Err() != nil || asked.Load() > 2 })
			equal(t, "whether it ended", reg.Err() != nil, c.Ends)
		})
	}
	for _, c := range b.Tables {
		run("table", c, func(t *testing.T) {
			table := connect(t, streaming(t, c.Events, c.Breaks)).NewTable(client.TableOptions{})
			defer table.Close()
			testkit.Eventually(t, "the table has seen it all", func() bool {
				s := table.Status()
				return s.Synced == (len(c.Events) > 0) && (s.Err != nil) == c.Breaks
			})
			for name, want := range map[string]engine.Code{"unknown": c.Unknown, "expired": c.Expired} {
				if _, err := table.Transfer(name, name, plan.TransferOptions{}); want != "" {
					wantCode(t, err, want)
				}
			}
		})
	}
}
