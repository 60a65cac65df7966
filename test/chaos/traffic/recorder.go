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

// recorder stands between the engines and one replica, and records the requests
// that the real client makes by itself: registrations, renewals and releases.
type recorder struct {
	*httptest.Server
	via, replica string
	log          *history.Log
	transport    *http.Transport
	// owners maps each lease to an Op that names its engine, boot and rank.
	owners      *sync.Map
	loseReplies atomic.Bool
}

func newRecorder(via, replica string, log *history.Log, owners *sync.Map) *recorder {
	rec := &recorder{via: via, replica: replica, log: log, owners: owners, transport: &http.Transport{MaxIdleConnsPerHost: 32}}
	rec.Server = httptest.NewServer(rec)
	return rec
}

func (rec *recorder) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	op := rec.describe(r, body)
	op.Via, op.Call = rec.via, rec.log.Now()
	status, reply, err := rec.forward(r, body, w.Header())
	switch {
	case err != nil:
		op.Code = engine.CodeUnavailable
	case status >= http.StatusBadRequest:
		var refusal engine.Error
		_ = json.Unmarshal(reply, &refusal) // A reply without a code fails validation.
		op.Code, op.Seen = observeRefusal(&refusal)
	case op.Kind == history.Register:
		var registered engine.Registered
		_ = json.Unmarshal(reply, &registered) // The client fails on it too.
		op.Seen = observe(&registered.Engine)
	}
	rec.log.Add(op)
	if err != nil || rec.loseReplies.Load() {
		panic(http.ErrAbortHandler)
	}
	w.WriteHeader(status)
	_, _ = w.Write(reply)
}

func (rec *recorder) describe(r *http.Request, body []byte) history.Op {
	var sent struct {
		Lease   string
		Workers []struct {
			Epoch int `json:"memory_epoch"`
		}
	}
	kind := history.Register
	if _, rest, onLease := strings.Cut(r.URL.Path, "/leases/"); onLease {
		var renews bool
		sent.Lease, renews = strings.CutSuffix(rest, "/renew")
		if renews {
			kind = history.Renew
		} else {
			kind = history.Release
		}
	} else if err := json.Unmarshal(body, &sent); err != nil {
		panic(err)
	}
	owner, _ := rec.owners.Load(sent.Lease)
	op := owner.(history.Op)
	op.Kind = kind
	if kind == history.Register {
		op.Epoch = sent.Workers[0].Epoch
	}
	return op
}

// forward copies the reply's header to the given one.
func (rec *recorder) forward(r *http.Request, body []byte, header http.Header) (status int, reply []byte, err error) {
	req, err := http.NewRequestWithContext(r.Context(), r.Method, rec.replica+r.URL.RequestURI(), bytes.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	req.Header = r.Header.Clone()
	resp, err := rec.transport.RoundTrip(req)
	if err != nil {
		return 0, nil, err
	}
	defer resp.Body.Close()
	maps.Copy(header, resp.Header)
	reply, err = io.ReadAll(resp.Body)
	return resp.StatusCode, reply, err
}

func (rec *recorder) close() {
	rec.CloseClientConnections()
	rec.Close()
	rec.transport.CloseIdleConnections()
}
