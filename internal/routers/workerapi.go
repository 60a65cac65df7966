package routers

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	maxReplyBytes = 64 << 20
	// labelPool is SMG's. It pairs two workers that both have it only if the values are equal.
	labelPool = "pairing_protocol"
	// unknownModel is what vllm-router calls the model of an engine that did not tell it.
	unknownModel = "unknown"
)

// workerAPI speaks the /workers routes, which sglang-router, SMG and vllm-router
// have in common.
type workerAPI struct {
	client    *http.Client
	base, key string
}

// worker is what is posted and what is listed. Each router ignores the fields
// that it does not know.
type worker struct {
	ID            string            `json:"id,omitempty"`
	URL           string            `json:"url"`
	Type          string            `json:"worker_type"`
	BootstrapPort int               `json:"bootstrap_port,omitempty"`
	APIKey        string            `json:"api_key,omitempty"`
	Labels        map[string]string `json:"labels,omitempty"`
	// Metadata is where all but SMG list the labels.
	Metadata map[string]string `json:"metadata,omitempty"`
	// SMG needs these two to build vLLM's kv_transfer_params.
	KVConnector string `json:"kv_connector,omitempty"`
	KVEngineID  string `json:"kv_engine_id,omitempty"`
	// Model is posted to vllm-router only.
	Model string `json:"model_id,omitempty"`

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

// checkURL refuses what these routers would take for something else, or never reach.
func checkURL(t Target) error {
	scheme, _, _ := strings.Cut(t.URL, "://")
	switch {
	case !slices.Contains([]string{"http", "https", "grpc", "grpcs"}, scheme):
		return errors.New("the router takes only http, https, grpc and grpcs, in lower case")
	case strings.ContainsAny(t.URL, "@?# "):
		return errors.New("the router adds paths and DP ranks to a worker's URL, so it may have no @, ?, # or space")
	default:
		return nil
	}
}

func workerOf(t Target, owner, filter string) worker {
	w := worker{
		URL: t.URL, Type: workerTypes[t.Role], KVConnector: kvConnectors[t.Connector],
		// The engine's own labels stay out, as routers read some names as settings.
		Labels: map[string]string{labelOwner: owner, labelBoots: t.Boots.String()},
	}
	if filter != "" {
		w.Labels[labelFilter] = filter
	}
	if t.Pool != "" {
		w.Labels[labelPool] = t.Pool
	}
	if t.Role == engine.Prefill {
		w.BootstrapPort = t.BootstrapPort
	}
	if t.Connector == engine.Mooncake {
		w.KVEngineID = t.EngineID
	}
	return w
}

func (w worker) label(name string) string { return cmp.Or(w.Labels[name], w.Metadata[name]) }

func (w worker) target() Target {
	return Target{
		URL: dpRankSuffix.ReplaceAllString(w.URL, ""), Role: keyOf(workerTypes, w.Type), Connector: keyOf(kvConnectors, w.KVConnector),
		BootstrapPort: w.BootstrapPort, EngineID: w.KVEngineID, Boots: parseBoots(w.label(labelBoots)), Pool: w.label(labelPool),
	}
}

func keyOf[K comparable](m map[K]string, value string) (key K) {
	for k, v := range m {
		if v == value {
			return k
		}
	}
	return key
}

func (a workerAPI) list(ctx context.Context) ([]worker, error) {
	var reply struct {
		Workers []worker `json:"workers"`
	}
	if _, err := a.call(ctx, http.MethodGet, "/workers", nil, &reply); err != nil {
		return nil, err
	}
	if reply.Workers == nil {
		return nil, fmt.Errorf("GET %s/workers has no list of workers: is it a router?", a.base)
	}
	return reply.Workers, nil
}

// routerCount returns how many routers sglang-router has inside: one, unless it runs with
// --enable-igw. It is 0 for SMG, which passes the question to an engine.
func (a workerAPI) routerCount(ctx context.Context) (int, error) {
	var reply struct {
		Count int `json:"routers_count"`
	}
	status, err := a.call(uncounted(ctx), http.MethodGet, "/get_server_info", nil, &reply)
	if status == 0 {
		return 0, err
	}
	return reply.Count, nil
}

// notReady reports whether the router says that it lacks the workers to serve.
func (a workerAPI) notReady(ctx context.Context) bool {
	status, _ := a.call(uncounted(ctx), http.MethodGet, "/readiness", nil, new(any))
	return status == http.StatusServiceUnavailable
}

type uncountedKey struct{}

// uncounted marks a question to which a refusal is an answer, and no failed call.
func uncounted(ctx context.Context) context.Context {
	return context.WithValue(ctx, uncountedKey{}, true)
}

// relabel returns what add does. Only SMG has it.
func (a workerAPI) relabel(ctx context.Context, id, pool string) (job string, err error) {
	var reply queuedJob
	_, err = a.call(ctx, http.MethodPatch, workerPath(id), map[string]any{"labels": map[string]string{labelPool: pool}}, &reply)
	return reply.ID, err
}

// queuedJob is a router's reply to an addition or a removal.
type queuedJob struct {
	ID string `json:"worker_id"`
}

// add returns the id to ask for the job by, or "" if the router is already done.
func (a workerAPI) add(ctx context.Context, w worker) (job string, err error) {
	var reply queuedJob
	_, err = a.call(ctx, http.MethodPost, "/workers", w, &reply)
	// vllm-router has no code for this refusal, only the name of another route.
	if e, ok := errors.AsType[*routerError](err); ok && bytes.Contains(e.body, []byte("add_prefill_server")) {
		err = fmt.Errorf("%w; start vllm-router with --enable-igw in place of --vllm-pd-disaggregation", err)
	}
	return reply.ID, err
}

// remove returns what add does. A worker that is already gone is no error.
func (a workerAPI) remove(ctx context.Context, key string) (job string, err error) {
	var reply queuedJob
	status, err := a.call(ctx, http.MethodDelete, workerPath(key), nil, &reply)
	if status == http.StatusNotFound {
		return "", nil
	}
	return reply.ID, err
}

// running reports whether a job is still queued or at work. Its failure is an error.
func (a workerAPI) running(ctx context.Context, job string) (bool, error) {
	var w worker
	status, err := a.call(ctx, http.MethodGet, workerPath(job), nil, &w)
	switch {
	case status == http.StatusNotFound:
		return false, nil
	case status == 0: // No answer, so the job may still add its worker.
		return true, nil
	case err != nil || w.Job == nil:
		return false, err
	case w.Job.Status == "failed":
		return false, fmt.Errorf("the router's job failed: %s", w.Job.Message)
	default:
		return w.Job.Status == "pending" || w.Job.Status == "processing", nil
	}
}

// routerError is a router's answer other than 2xx.
type routerError struct {
	status string
	body   []byte
}

func (e *routerError) Error() string { return fmt.Sprintf("%s: %.300s", e.status, e.body) }

func workerPath(key string) string { return "/workers/" + url.PathEscape(key) }

func (a workerAPI) call(ctx context.Context, method, path string, in, out any) (status int, err error) {
	var body []byte
	if in != nil {
		body, err = json.Marshal(in)
		if err != nil {
			return 0, err
		}
	}
	req, err := http.NewRequestWithContext(ctx, method, a.base+path, bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	req.Header.Set("Content-Type", "application/json")
	if a.key != "" {
		req.Header.Set("Authorization", "Bearer "+a.key)
	}
	resp, err := a.client.Do(req)
	if err != nil {
		return 0, fmt.Errorf("the router does not answer: %w", err)
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(io.LimitReader(resp.Body, maxReplyBytes))
	switch {
	case resp.StatusCode == http.StatusUnauthorized || resp.StatusCode == http.StatusForbidden:
		err = fmt.Errorf("%s: check the router's API key", resp.Status)
	case resp.StatusCode/100 != 2:
		err = &routerError{resp.Status, body}
	case err == nil:
		err = json.Unmarshal(body, out)
	}
	if err != nil {
		err = fmt.Errorf("%s %s%s: %w", method, a.base, path, err)
	}
	return resp.StatusCode, err
}
