package feed_test

import (
	"encoding/json"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/internal/feed/workerapi"
)

type worker = workerapi.Entry

// standInRouter has sglang-router's /workers routes: a change is a job, which is
// done once it has been polled twice. test/interop runs the real routers.
type standInRouter struct {
	URL string
	t   *testing.T
	// holdPosts, while locked, keeps additions from being answered.
	holdPosts sync.RWMutex

	mu      sync.Mutex
	workers map[string]worker
	jobs    map[string]*standInJob
	// refuse makes the jobs for that URL fail.
	refuse string
	// forbidden, if set, says which two workers the router must never have or be adding at once.
	forbidden func(a, b worker) bool
	// mixesModels makes it say that it has one router inside, as sglang-router without --enable-igw does.
	mixesModels bool
	// stall keeps the jobs for that URL from ending.
	stall string
	lists int
	log   []string
}

type standInJob struct {
	worker worker
	remove bool
	polls  int
}

func newStandInRouter(t *testing.T) *standInRouter {
	r, mux := &standInRouter{t: t}, http.NewServeMux()
	r.restart()
	for pattern, handle := range map[string]func(*http.Request) (int, any){
		"GET /workers": r.list, "POST /workers": r.add, "GET /workers/{id}": r.poll, "DELETE /workers/{id}": r.remove,
		"GET /get_server_info": r.info,
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, req *http.Request) {
			if req.Method == http.MethodPost {
				r.holdPosts.RLock()
				defer r.holdPosts.RUnlock()
			}
			r.mu.Lock()
			defer r.mu.Unlock()
			status, body := handle(req)
			w.WriteHeader(status)
			_ = json.NewEncoder(w).Encode(body)
		})
	}
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	r.URL = server.URL
	return r
}

func (r *standInRouter) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}

func (r *standInRouter) restart() {
	r.locked(func() { r.workers, r.jobs = map[string]worker{}, map[string]*standInJob{} })
}

func (r *standInRouter) list(*http.Request) (int, any) {
	r.lists++
	return http.StatusOK, map[string]any{"workers": slices.AppendSeq([]worker{}, maps.Values(r.workers))}
}

func (r *standInRouter) info(*http.Request) (int, any) {
	if r.mixesModels {
		return http.StatusOK, map[string]int{"routers_count": 1}
	}
	return http.StatusServiceUnavailable, nil
}

func (r *standInRouter) add(req *http.Request) (int, any) {
	var w worker
	_ = json.NewDecoder(req.Body).Decode(&w)
	w.ID, w.Metadata, w.Labels, w.Healthy = uuid.NewString(), w.Labels, nil, true
	for _, other := range r.workers {
		if other.URL == w.URL {
			r.t.Errorf("%s was added while the router had it", w.URL)
		}
	}
	others := slices.Collect(maps.Values(r.workers))
	for _, job := range r.jobs {
		others = append(others, job.worker)
	}
	for _, other := range others {
		if r.forbidden != nil && r.forbidden(w, other) {
			r.t.Errorf("%s was added while the router had or was adding %s", w.URL, other.URL)
		}
	}
	return r.queue("add", &standInJob{worker: w})
}

func (r *standInRouter) remove(req *http.Request) (int, any) {
	w, ok := r.workers[req.PathValue("id")]
	if !ok {
		return http.StatusNotFound, nil
	}
	return r.queue("remove", &standInJob{worker: w, remove: true})
}

func (r *standInRouter) queue(what string, job *standInJob) (int, any) {
	for _, other := range r.jobs {
		if other.worker.URL == job.worker.URL {
			r.t.Errorf("%s of %s came before the last job was done", what, job.worker.URL)
		}
	}
	r.jobs[job.worker.ID], r.log = job, append(r.log, what+" "+hostOf(job.worker.URL))
	return http.StatusAccepted, map[string]string{"worker_id": job.worker.ID}
}

func (r *standInRouter) poll(req *http.Request) (int, any) {
	id := req.PathValue("id")
	job := r.jobs[id]
	if job == nil {
		return http.StatusNotFound, nil
	}
	job.polls++
	if job.polls < 2 || job.worker.URL == r.stall {
		return http.StatusOK, json.RawMessage(`{"job_status": {"status": "processing"}}`)
	}
	delete(r.jobs, id)
	switch {
	case job.worker.URL == r.refuse:
		return http.StatusOK, json.RawMessage(`{"job_status": {"status": "failed", "message": "no route to the worker"}}`)
	case job.remove:
		delete(r.workers, id)
		return http.StatusNotFound, nil
	default:
		r.workers[id] = job.worker
		return http.StatusOK, job.worker
	}
}

func hostOf(url string) string { return strings.TrimPrefix(url, "http://") }

// hosts lists the workers, sorted.
func (r *standInRouter) hosts() string {
	var hosts []string
	r.locked(func() {
		for _, w := range r.workers {
			hosts = append(hosts, hostOf(w.URL))
		}
	})
	slices.Sort(hosts)
	return strings.Join(hosts, " ")
}

// takeLog returns the changes asked for since the last call.
func (r *standInRouter) takeLog() (log string) {
	r.locked(func() { log, r.log = strings.Join(r.log, ", "), nil })
	return log
}
