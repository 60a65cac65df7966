// Package workerapi speaks the /workers routes that sglang-router, SMG and vllm-router have in common, and follows their jobs.
package workerapi

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
)

const (
	maxReplyBytes = 64 << 20
	// labelPool is SMG's. It pairs two workers that both have it only if the values are equal.
	labelPool = "pairing_protocol"
	// statusDraining is SMG's, for a worker that it has stopped picking and will soon drop.
	statusDraining = "draining"
)

// Entry is a worker as it is posted and listed. Each router ignores the fields that it does not know.
type Entry struct {
	ID            string            `json:"id,omitempty"`
	URL           string            `json:"url"`
	Type          string            `json:"worker_type"`
	BootstrapPort int               `json:"bootstrap_port,omitempty"`
	APIKey        string            `json:"api_key,omitempty"`
	Model         string            `json:"model_id,omitempty"`
	Labels        map[string]string `json:"labels,omitempty"`
	// Metadata is where all but SMG list the labels.
	Metadata map[string]string `json:"metadata,omitempty"`
	// SMG needs these two to build vLLM's kv_transfer_params.
	KVConnector string `json:"kv_connector,omitempty"`
	KVEngineID  string `json:"kv_engine_id,omitempty"`

	// The rest is only listed, and Status and Pairing only by SMG.
	Healthy bool   `json:"is_healthy,omitempty"`
	Status  string `json:"status,omitempty"`
	Pairing string `json:"pd_pairing,omitempty"`
	Job     *struct {
		Status  string `json:"status"`
		Message string `json:"message"`
	} `json:"job_status,omitempty"`
}

var (
	workerTypes  = map[engine.Role]string{engine.Prefill: "prefill", engine.Decode: "decode", engine.Both: "regular"}
	kvConnectors = map[engine.Connector]string{engine.NIXL: "NixlConnector", engine.Mooncake: "MooncakeConnector"}
	// A DP-aware router lists one worker as url@0, url@1 and so on.
	dpRankSuffix = regexp.MustCompile(`@\d+$`)
)

// NewEntry returns what to post for a worker. The engine's own labels stay out, as routers read some names as settings.
func (c *Client) NewEntry(w feed.Worker) Entry {
	e := Entry{URL: w.URL, Type: workerTypes[w.Role], KVConnector: kvConnectors[w.Connector], Labels: w.Mark(c.Owner)}
	e.APIKey = c.WorkerAPIKey
	if w.Pool != "" {
		e.Labels[labelPool] = w.Pool
	}
	if w.Role == engine.Prefill {
		e.BootstrapPort = w.BootstrapPort
	}
	if w.Connector == engine.Mooncake {
		e.KVEngineID = w.EngineID
	}
	return e
}

// Listed is the inverse of NewEntry.
func (e Entry) Listed() feed.Listed {
	labels := e.Labels
	if len(labels) == 0 {
		labels = e.Metadata
	}
	w := feed.Recall(feed.Worker{
		URL: dpRankSuffix.ReplaceAllString(e.URL, ""), Role: feed.RoleOf(workerTypes, e.Type),
		BootstrapPort: e.BootstrapPort, EngineID: e.KVEngineID, Pool: labels[labelPool],
	}, labels)
	for connector, name := range kvConnectors {
		if name == e.KVConnector {
			w.Connector = connector
		}
	}
	w.Healthy = e.Healthy
	if e.Status == statusDraining {
		w.Phase = feed.Retired
	}
	return w
}

// Check refuses the URLs that these routers would take for something else or never reach,
// and the prefill and decode engines whose legs the router does not send.
func Check(engines []*engine.Summary, router, advice string, lacksLegs func(engine.Connector) bool) map[string]error {
	refused := map[string]error{}
	for _, e := range engines {
		scheme, _, _ := strings.Cut(e.Endpoint, "://")
		switch {
		case !slices.Contains([]string{"http", "https", "grpc", "grpcs"}, scheme):
			refused[e.Name] = errors.New("the router takes only http, https, grpc and grpcs, in lower case")
		case strings.ContainsAny(e.Endpoint, "@?# "):
			refused[e.Name] = errors.New("the router adds paths and DP ranks to a worker's URL, so it may have no @, ?, # or space")
		case e.Role != engine.Both && lacksLegs(e.Connector):
			const format = "%s does not send the legs of the connector %s, so no KV would move: %s"
			refused[e.Name] = fmt.Errorf(format, router, e.Connector, advice)
		}
	}
	return refused
}

// queuedJob is a router's reply to a change. ID is empty if the router is already done.
type queuedJob struct {
	ID string `json:"worker_id"`
}

func (c *Client) list(ctx context.Context) ([]Entry, error) {
	var reply struct {
		Workers []Entry `json:"workers"`
	}
	if _, err := c.call(ctx, http.MethodGet, "/workers", nil, &reply); err != nil {
		return nil, err
	}
	if reply.Workers == nil {
		return nil, fmt.Errorf("GET %s/workers has no list of workers: is it a router?", c.URL)
	}
	return reply.Workers, nil
}

// Post asks for an addition, and returns the id of its job. Unlike Add, it does not follow the job.
func (c *Client) Post(ctx context.Context, e Entry) (job string, err error) {
	var reply queuedJob
	_, err = c.call(ctx, http.MethodPost, "/workers", e, &reply)
	return reply.ID, err
}

func (c *Client) patch(ctx context.Context, e Entry, pool string) (job string, err error) {
	var reply queuedJob
	_, err = c.call(ctx, http.MethodPatch, workerPath(e.ID), map[string]any{"labels": map[string]string{labelPool: pool}}, &reply)
	return reply.ID, err
}

// delete takes a worker that is already gone for no error.
func (c *Client) delete(ctx context.Context, e Entry) (job string, err error) {
	var reply queuedJob
	id := e.ID
	if c.RemovesByURL {
		id = e.URL
	}
	status, err := c.call(ctx, http.MethodDelete, workerPath(id), nil, &reply)
	if status == http.StatusNotFound {
		return "", nil
	}
	return reply.ID, err
}

// running reports whether a job is still queued or at work. Its failure is an error.
func (c *Client) running(ctx context.Context, job string) (bool, error) {
	var e Entry
	status, err := c.call(ctx, http.MethodGet, workerPath(job), nil, &e)
	switch {
	case status == http.StatusNotFound:
		return false, nil
	case status == 0: // No answer, so the job may still add its worker.
		return true, nil
	case err != nil || e.Job == nil:
		return false, err
	case e.Job.Status == "failed":
		return false, fmt.Errorf("the router's job failed: %s", e.Job.Message)
	default:
		return e.Job.Status == "pending" || e.Job.Status == "processing", nil
	}
}

// RefusalError is a router's answer other than 2xx.
type RefusalError struct {
	Status string
	Body   []byte
}

func (e *RefusalError) Error() string { return fmt.Sprintf("%s: %.300s", e.Status, e.Body) }

func workerPath(id string) string { return "/workers/" + url.PathEscape(id) }

// call counts its failures. A 404 for one worker is none: it is how a router says that the worker is gone, or that its job is over.
func (c *Client) call(ctx context.Context, method, path string, in, out any) (status int, err error) {
	status, err = c.router.Send(ctx, method, path, in, out)
	if err != nil && (status != http.StatusNotFound || path == "/workers") {
		c.OnFailedCall(method)
	}
	return status, err
}

// Ask puts a question to which a refusal is an answer. The status is 0 if the router did not answer.
func (c *Client) Ask(ctx context.Context, path string, out any) (status int, err error) {
	ctx, cancel := context.WithTimeout(ctx, askTimeout)
	defer cancel()
	status, err = c.router.Send(ctx, http.MethodGet, path, nil, out)
	if status == 0 {
		c.OnFailedCall(http.MethodGet)
	}
	return status, err
}

// Server is an HTTP server that speaks JSON.
type Server struct {
	Client      *http.Client
	URL, APIKey string
}

// Send makes one request, and decodes the reply into out unless that is nil. The status is 0 if there was no answer.
func (s Server) Send(ctx context.Context, method, path string, in, out any) (status int, err error) {
	var body []byte
	if in != nil {
		body, err = json.Marshal(in)
		if err != nil {
			return 0, err
		}
	}
	req, err := http.NewRequestWithContext(ctx, method, s.URL+path, bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	req.Header.Set("Content-Type", "application/json")
	if s.APIKey != "" {
		req.Header.Set("Authorization", "Bearer "+s.APIKey)
	}
	resp, err := s.Client.Do(req)
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err // Without the local port, for which it would be logged anew at each try.
	}
	if err != nil {
		return 0, fmt.Errorf("%s does not answer: %w", s.URL, err)
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(io.LimitReader(resp.Body, maxReplyBytes))
	switch {
	case resp.StatusCode == http.StatusUnauthorized || resp.StatusCode == http.StatusForbidden:
		err = fmt.Errorf("%s: check the router's API key", resp.Status)
	case resp.StatusCode/100 != 2:
		err = &RefusalError{resp.Status, body}
	case err == nil && out != nil:
		err = json.Unmarshal(body, out)
	}
	if err != nil {
		err = fmt.Errorf("%s %s%s: %w", method, s.URL, path, err)
	}
	return resp.StatusCode, err
}
