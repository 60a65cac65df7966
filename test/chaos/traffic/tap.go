package traffic

import (
	"bytes"
	"encoding/json"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/test/chaos/history"
)

// tap stands between the engines and one replica, and records the requests
// that the real client makes by itself: registrations, renewals and releases.
type tap struct {
	*httptest.Server
	via, replica string
	log          *history.Log
	transport    *http.Transport
	// owners maps each lease to an Op that names its engine, boot and rank.
	owners      *sync.Map
	loseReplies atomic.Bool
}

func newTap(via, replica string, log *history.Log, owners *sync.Map) *tap {
	t := &tap{via: via, replica: replica, log: log, owners: owners, transport: &http.Transport{MaxIdleConnsPerHost: 32}}
	t.Server = httptest.NewServer(t)
	return t
}

func (t *tap) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	op := t.describe(r, body)
	op.Via, op.Call = t.via, t.log.Now()
	status, reply, err := t.forward(r, body, w.Header())
	switch {
	case err != nil:
		op.Code = engine.CodeUnavailable
	case status >= http.StatusBadRequest:
		var refusal engine.Error
		_ = json.Unmarshal(reply, &refusal) // A reply without a code fails validation.
		op.Code, op.Seen = sightRefusal(&refusal)
	case op.Kind == history.Register:
		var registered engine.Registered
		_ = json.Unmarshal(reply, &registered) // The client fails on it too.
		op.Seen = sight(&registered.Engine)
	}
	if t.log.Add(op); err != nil || t.loseReplies.Load() {
		panic(http.ErrAbortHandler)
	}
	w.WriteHeader(status)
	_, _ = w.Write(reply)
}

func (t *tap) describe(r *http.Request, body []byte) history.Op {
	var sent struct {
		Lease   string
		Workers []struct {
			Epoch int `json:"memory_epoch"`
		}
	}
	kind := history.Register
	if _, rest, onLease := strings.Cut(r.URL.Path, "/leases/"); onLease {
		var renews bool
		if sent.Lease, renews = strings.CutSuffix(rest, "/renew"); renews {
			kind = history.Renew
		} else {
			kind = history.Release
		}
	} else if err := json.Unmarshal(body, &sent); err != nil {
		panic(err)
	}
	owner, _ := t.owners.Load(sent.Lease)
	op := owner.(history.Op)
	if op.Kind = kind; kind == history.Register {
		op.Epoch = sent.Workers[0].Epoch
	}
	return op
}

// forward copies the reply's header to the given one.
func (t *tap) forward(r *http.Request, body []byte, header http.Header) (status int, reply []byte, err error) {
	req, err := http.NewRequestWithContext(r.Context(), r.Method, t.replica+r.URL.RequestURI(), bytes.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	req.Header = r.Header.Clone()
	resp, err := t.transport.RoundTrip(req)
	if err != nil {
		return 0, nil, err
	}
	defer resp.Body.Close()
	maps.Copy(header, resp.Header)
	reply, err = io.ReadAll(resp.Body)
	return resp.StatusCode, reply, err
}

func (t *tap) close() {
	t.CloseClientConnections()
	t.Close()
	t.transport.CloseIdleConnections()
}
