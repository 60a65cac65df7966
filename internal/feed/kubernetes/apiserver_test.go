package kubernetes_test

import (
	"encoding/json"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/internal/podref"
	"github.com/kvregistry/kvregistry/internal/retry"
)

type object = map[string]any

type pod struct {
	podref.Ref
	labels            map[string]string
	node              string
	unready, deleting bool
	version           int
}

func (p *pod) object() object {
	metadata := object{
		"namespace": p.Namespace, "name": p.Name, "uid": p.UID, "labels": maps.Clone(p.labels), "resourceVersion": strconv.Itoa(p.version),
	}
	if p.deleting {
		metadata["deletionTimestamp"] = "2030-01-01T00:00:00Z"
	}
	ready := object{"type": "ContainersReady", "status": map[bool]string{false: "True", true: "False"}[p.unready]}
	return object{
		"apiVersion": "v1", "kind": "Pod", "metadata": metadata,
		"spec": object{"nodeName": p.node}, "status": object{"conditions": []object{ready}},
	}
}

type event struct {
	Type   string `json:"type"`
	Object object `json:"object"`
	// list is the path that has the object.
	list string
}

// apiServer stands in for Kubernetes, with faults that the real one in test/kubernetes cannot be made to have.
type apiServer struct {
	*httptest.Server
	mu     sync.Mutex
	pods   map[string]*pod
	events []event
	// history has the serving pods after each patch.
	history []string
	// watchesLag holds events back, and repliesAreLost answers each patch with 504 once it is made.
	watchesLag, repliesAreLost bool
	// forbidden is the end of a path that gets 403.
	forbidden string
}

const nodesPath = "/api/v1/nodes"

func podsPath(namespace string) string { return "/api/v1/namespaces/" + namespace + "/pods" }

func newAPIServer(t *testing.T) *apiServer {
	s, mux := &apiServer{pods: map[string]*pod{}}, http.NewServeMux()
	mux.HandleFunc("GET /", s.read)
	mux.HandleFunc("PATCH "+podsPath("{namespace}")+"/{name}", s.patch)
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var forbidden string
		s.locked(func() { forbidden = s.forbidden })
		if forbidden != "" && strings.HasSuffix(r.URL.Path, forbidden) {
			http.Error(w, "RBAC says no", http.StatusForbidden)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		mux.ServeHTTP(w, r)
	}))
	t.Cleanup(s.Close)
	return s
}

func (s *apiServer) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

// read has no state but the events, which a watch sends from the first.
func (s *apiServer) read(w http.ResponseWriter, r *http.Request) {
	switch {
	case r.URL.Path == nodesPath && r.FormValue("fieldSelector") != "spec.unschedulable=true":
		http.Error(w, "the stand-in has only the cordoned nodes", http.StatusBadRequest)
		return
	case r.FormValue("sendInitialEvents") != "":
		http.Error(w, "as an older server", http.StatusUnprocessableEntity)
		return
	case r.FormValue("watch") == "":
		s.locked(func() {
			latest := map[any]object{}
			for _, e := range s.events {
				if name := e.Object["metadata"].(object)["name"]; e.list == r.URL.Path && e.Type == "DELETED" {
					delete(latest, name)
				} else if e.list == r.URL.Path {
					latest[name] = e.Object
				}
			}
			metadata := object{"resourceVersion": strconv.Itoa(len(s.events))}
			_ = json.NewEncoder(w).Encode(object{"apiVersion": "v1", "kind": "List", "metadata": metadata, "items": slices.Collect(maps.Values(latest))})
		})
		return
	}
	for next, _ := strconv.Atoi(r.FormValue("resourceVersion")); retry.Sleep(r.Context(), 2*time.Millisecond); w.(http.Flusher).Flush() {
		s.locked(func() {
			for ; next < len(s.events) && !s.watchesLag; next++ {
				if s.events[next].list == r.URL.Path {
					_ = json.NewEncoder(w).Encode(s.events[next])
				}
			}
		})
	}
}

func (s *apiServer) patch(w http.ResponseWriter, r *http.Request) {
	var patch struct {
		Metadata struct {
			UID    string
			Labels map[string]*string
		}
	}
	decoder := json.NewDecoder(r.Body)
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&patch)
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.pods[r.PathValue("name")]
	if err != nil || p == nil || patch.Metadata.UID != "" && patch.Metadata.UID != p.UID {
		http.Error(w, "not a patch of this pod's labels", http.StatusUnprocessableEntity)
		return
	}
	for key, value := range patch.Metadata.Labels {
		delete(p.labels, key)
		if value != nil {
			p.labels[key] = *value
		}
	}
	s.publish("MODIFIED", p)
	s.history = append(s.history, s.servingLocked())
	if s.repliesAreLost {
		http.Error(w, "timeout", http.StatusGatewayTimeout)
		return
	}
	_ = json.NewEncoder(w).Encode(p.object())
}

func (s *apiServer) publish(kind string, p *pod) {
	p.version = len(s.events) + 1
	s.events = append(s.events, event{kind, p.object(), podsPath(p.Namespace)})
}

// create replaces any pod of that name. Its node has its name.
func (s *apiServer) create(namespace, name string) podref.Ref {
	p := &pod{Ref: podref.Ref{Namespace: namespace, Name: name, UID: uuid.NewString()}, labels: map[string]string{"app": name}, node: name}
	s.locked(func() {
		if old := s.pods[name]; old != nil {
			s.publish("DELETED", old)
		}
		s.pods[name] = p
		s.publish("ADDED", p)
	})
	return p.Ref
}

func (s *apiServer) edit(name string, change func(*pod)) {
	s.locked(func() {
		change(s.pods[name])
		s.publish("MODIFIED", s.pods[name])
	})
}

func (s *apiServer) cordon(node string, on bool) {
	s.locked(func() {
		metadata := object{"name": node, "resourceVersion": strconv.Itoa(len(s.events) + 1)}
		kind := map[bool]string{true: "ADDED", false: "DELETED"}[on]
		s.events = append(s.events, event{kind, object{"apiVersion": "v1", "kind": "Node", "metadata": metadata}, nodesPath})
	})
}

func (s *apiServer) labels(name string) (labels map[string]string) {
	s.locked(func() { labels = maps.Clone(s.pods[name].labels) })
	return labels
}

func (s *apiServer) patches() (history []string) {
	s.locked(func() { history = slices.Clone(s.history) })
	return history
}

func (s *apiServer) serving() (names string) {
	s.locked(func() { names = s.servingLocked() })
	return names
}

func (s *apiServer) servingLocked() string {
	names := slices.Sorted(maps.Keys(s.pods))
	return strings.Join(slices.DeleteFunc(names, func(name string) bool { return s.pods[name].labels["kvregistry_serving"] != "true" }), " ")
}
