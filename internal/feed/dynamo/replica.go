package dynamo

import (
	"context"
	"fmt"
	"net/http"
	"slices"

	"github.com/kvregistry/kvregistry/internal/feed/workerapi"
)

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

// replica is one indexer. Replicas share no registrations.
type replica struct {
	server       workerapi.Server
	onFailedCall func(method string)
	// instances are the feed's own as last listed, or err is why they could not be.
	instances []instance
	err       error
}

func (r *replica) list(ctx context.Context, isOurs func(id uint64) bool) {
	var all []instance
	status, err := r.call(ctx, http.MethodGet, "/workers", nil, &all)
	if err != nil && status == http.StatusOK {
		err = fmt.Errorf("%s does not answer /workers as Dynamo's indexer does: %w", r.server.URL, err)
	}
	r.instances, r.err = slices.DeleteFunc(all, func(i instance) bool { return !isOurs(i.ID) }), err
}

// sync removes first, as a model's block size is free again only once its last engine has left.
func (r *replica) sync(ctx context.Context, wanted []registration, mustLeave func(instance) bool) (problems []error) {
	if r.err != nil {
		return []error{r.err}
	}
	// A call with no reply ends the step, as each further one could take the whole timeout.
	post := func(path string, body any) (replied bool) {
		status, err := r.call(ctx, http.MethodPost, path, body, nil)
		if err != nil {
			problems = append(problems, err)
		}
		return status != 0
	}
	has := map[uint64]map[int]string{}
	for _, i := range r.instances {
		has[i.ID] = i.Endpoints
		body := map[string]any{"instance_id": i.ID, "model_name": i.Model}
		if mustLeave(i) && !post("/unregister", body) {
			return problems
		}
	}
	for _, w := range wanted {
		if has[w.ID][w.DP] == "" && !post("/register", w) {
			return problems
		}
	}
	return problems
}

// call takes a 404 for a removal as done. The status is 0 if there was no answer.
func (r *replica) call(ctx context.Context, method, path string, in, out any) (status int, err error) {
	status, err = r.server.Send(ctx, method, path, in, out)
	if err == nil || status == http.StatusNotFound && path == "/unregister" {
		return status, nil
	}
	if r.onFailedCall != nil {
		r.onFailedCall(method)
	}
	if status != 0 && in != nil {
		err = fmt.Errorf("%w, for %+v", err, in)
	}
	return status, err
}
