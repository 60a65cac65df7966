package feed

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// The router keeps these labels, so a feed needs no state of its own.
const (
	labelOwner  = "kvregistry_owner"
	labelFilter = "kvregistry_filter"
	labelBoots  = "kvregistry_boots"
	labelModel  = "kvregistry_model"
)

const (
	// MaxLabelBytes is the longest value that SMG takes.
	MaxLabelBytes = 4096
	// namedBoots is how many boots fit in a label, whatever their names.
	namedBoots = 7
)

// Worker is one endpoint of a router, and the engines behind it.
type Worker struct {
	URL       string
	Role      engine.Role
	Connector engine.Connector
	// Model is the registry's name of the model. It may be empty for a worker known only from the router.
	Model string
	// BootstrapPort and EngineID are zero where the engine has none, or several ids.
	BootstrapPort int
	EngineID      string
	Labels        map[string]string
	// Boots has one entry, or one per engine that shares the endpoint, by DP offset.
	Boots Boots
	// Spec is that of the first engine. It is nil for a worker known only from the router.
	Spec *engine.Spec
	// Pool is the label that keeps pools apart in the router, if it has one.
	Pool string
}

// NewWorker returns the worker of the engines that share one endpoint.
func NewWorker(engines ...*engine.Summary) Worker {
	first := engines[0]
	w := Worker{
		URL: strings.TrimRight(first.Endpoint, "/"), Role: first.Role, Connector: first.Connector, Model: first.Model.Name,
		Labels: first.Labels, Spec: &first.Spec,
	}
	if first.Bootstrap != nil {
		w.BootstrapPort = first.Bootstrap.Port
	}
	if len(engines) == 1 && len(first.Replicas) == 1 {
		w.EngineID = first.Replicas[0].EngineID
	}
	for _, s := range engines {
		w.Boots = append(w.Boots, Boot{s.Name, s.BootID, s.Generation})
	}
	return w
}

// Key is the same for all spellings of the worker's URL.
func (w Worker) Key() string { return engine.CanonicalEndpoint(w.URL) }

// Name is that of the first engine, or else the URL.
func (w Worker) Name() string {
	if len(w.Boots) == 0 {
		return w.URL
	}
	return w.Boots[0].Name
}

// Mark returns the labels by which a feed knows the worker again.
func (w Worker) Mark(owner Owner) map[string]string {
	labels := map[string]string{labelOwner: owner.Name, labelFilter: owner.Filter, labelBoots: w.Boots.String(), labelModel: w.Model}
	maps.DeleteFunc(labels, func(_, value string) bool { return value == "" })
	return labels
}

// MarkLabels lists the names of the labels that Mark may set.
func MarkLabels() []string { return []string{labelOwner, labelFilter, labelBoots, labelModel} }

// Recall is the inverse of Mark. w has what else the router shows of the worker.
func Recall(w Worker, labels map[string]string) Listed {
	w.Boots, w.Model = parseBoots(labels[labelBoots]), labels[labelModel]
	return Listed{Worker: w, Owner: Owner{labels[labelOwner], labels[labelFilter]}}
}

// AlternateRoles orders workers so that the first two can already serve a request.
func AlternateRoles(workers []Worker) []Worker {
	byRole := map[engine.Role][]Worker{}
	for _, w := range workers {
		byRole[w.Role] = append(byRole[w.Role], w)
	}
	var ordered []Worker
	for i := 0; len(ordered) < len(workers); i++ {
		for _, role := range slices.Sorted(maps.Keys(byRole)) {
			if i < len(byRole[role]) {
				ordered = append(ordered, byRole[role][i])
			}
		}
	}
	return ordered
}

// RoleOf returns the role for which a router has this word, or "".
func RoleOf(words map[engine.Role]string, word string) engine.Role {
	for role, w := range words {
		if w == word {
			return role
		}
	}
	return ""
}

// Boot is one life of a named engine.
type Boot struct {
	Name, ID   string
	Generation int64
}

// Boots are the boots behind one Worker.
type Boots []Boot

// String is the value of labelBoots. It names every boot if they fit.
func (bs Boots) String() string {
	if label := bs.join(); len(label) <= MaxLabelBytes {
		return label
	}
	return bs.folded().join()
}

// folded replaces all but the first boots of a long list by one that has their count
// as its name and their digest as its id. Folding again changes nothing.
func (bs Boots) folded() Boots {
	if len(bs) <= namedBoots+1 {
		return bs
	}
	rest := bs[namedBoots:]
	var identities []string
	for _, b := range rest {
		identities = append(identities, b.Name, b.ID)
	}
	return append(slices.Clone(bs[:namedBoots]), Boot{"+" + strconv.Itoa(len(rest)), digest(identities), rest.newest()})
}

func (bs Boots) firstID() string {
	if len(bs) == 0 {
		return ""
	}
	return bs[0].ID
}

func (bs Boots) join() string {
	parts := make([]string, len(bs))
	for i, b := range bs {
		parts[i] = fmt.Sprintf("%s/%s/%d", b.Name, b.ID, b.Generation)
	}
	return strings.Join(parts, ",")
}

// parseBoots gives nil for a label that no feed wrote.
func parseBoots(label string) Boots {
	var bs Boots
	for part := range strings.SplitSeq(label, ",") {
		fields := strings.Split(part, "/")
		generation, err := strconv.ParseInt(fields[len(fields)-1], 10, 64)
		if len(fields) != 3 || err != nil {
			return nil
		}
		bs = append(bs, Boot{fields[0], fields[1], generation})
	}
	return bs
}

// same ignores generations, which may rise when etcd has lost its data.
func (bs Boots) same(other Boots) bool {
	return slices.EqualFunc(bs.folded(), other.folded(), func(a, b Boot) bool { return a.Name == b.Name && a.ID == b.ID })
}

func (bs Boots) newest() (generation int64) {
	for _, b := range bs {
		generation = max(generation, b.Generation)
	}
	return generation
}

func (bs Boots) includes(id string) bool {
	return slices.ContainsFunc(bs, func(b Boot) bool { return b.ID == id })
}

// digest is a short name for a value that can be written as JSON.
func digest(v any) string {
	text, _ := json.Marshal(v)
	sum := sha256.Sum256(text)
	return hex.EncodeToString(sum[:8])
}
