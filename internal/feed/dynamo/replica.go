package dynamo

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
)

const maxReplyBytes = 64 << 20

// instance is an entry of GET /workers.
type instance struct {
	ID    uint64 `json:"instance_id"`
	Model string `json:"model_name"`
	// Endpoints are by DP rank.
	Endpoints map[int]string `json:"endpoints"`
}

// registration is the body of POST /register, for one DP rank.
type registration struct {
	ID        uint64 `json:"instance_id"`
	Model     string `json:"model_name"`
	Group     string `json:"routing_group"`
	DP        int    `json:"dp_rank"`
	Endpoint  string `json:"endpoint"`
	Replay    string `json:"replay_endpoint,omitempty"`
	BlockSize int    `json:"block_size"`
}

// errNoReply ends a step's calls to a replica, each of which could take the whole timeout.
var errNoReply = errors.New("gives no reply")

// replica is one indexer. Replicas share no registrations.
type replica struct {
	url          string
	client       *http.Client
	onFailedCall func(method string)
	// instances are the feed's own as last listed, or err is why they could not be.
	instances []instance
	err       error
}

func (r *replica) list(ctx context.Context, isOurs func(id uint64) bool) {
	var all []instance
	reply, err := r.call(ctx, http.MethodGet, "/workers", nil, http.StatusOK)
	if err == nil && json.Unmarshal(reply, &all) != nil {
		err = fmt.Errorf("%s does not answer /workers as Dynamo's indexer does", r.url)
	}
	r.instances, r.err = slices.DeleteFunc(all, func(i instance) bool { return !isOurs(i.ID) }), err
}

// sync removes first, as a model's block size is free again only once its last engine has left.
func (r *replica) sync(ctx context.Context, wanted []registration, mustLeave func(instance) bool) (problems []error) {
	if r.err != nil {
		return []error{r.err}
	}
	post := func(path string, body any, fine ...int) (replied bool) {
		_, err := r.call(ctx, http.MethodPost, path, body, fine...)
		if err != nil {
			problems = append(problems, err)
		}
		return !errors.Is(err, errNoReply)
	}
	has := map[uint64]map[int]string{}
	for _, i := range r.instances {
		has[i.ID] = i.Endpoints
		body := map[string]any{"instance_id": i.ID, "model_name": i.Model}
		if mustLeave(i) && !post("/unregister", body, http.StatusOK, http.StatusNotFound) {
			return problems
		}
	}
	for _, w := range wanted {
		if has[w.ID][w.DP] == "" && !post("/register", w, http.StatusCreated) {
			return problems
		}
	}
	return problems
}

func (r *replica) call(ctx context.Context, method, path string, body any, fine ...int) (reply []byte, err error) {
	var text []byte
	if body != nil {
		text, _ = json.Marshal(body) // It has only texts and numbers.
	}
	req, err := http.NewRequestWithContext(ctx, method, r.url+path, bytes.NewReader(text))
	if err != nil {
		return nil, err
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := r.client.Do(req)
	if err == nil {
		defer resp.Body.Close()
		reply, err = io.ReadAll(io.LimitReader(resp.Body, maxReplyBytes))
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		err = op.Err // Without the local port, for which it would be logged anew at each try.
	}
	switch {
	case err != nil:
		err = fmt.Errorf("the indexer %s %w: %w", r.url, errNoReply, err)
	case !slices.Contains(fine, resp.StatusCode):
		err = fmt.Errorf("the indexer %s answered %d to %s %s: %.300s", r.url, resp.StatusCode, path, text, reply)
	}
	if err != nil && r.onFailedCall != nil {
		r.onFailedCall(method)
	}
	return reply, err
}
