package llmd

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/feed"
)

const (
	labelRole = "llm-d.ai/role"
	// labelEngineType tells llm-d the names of an engine's metrics. Without it, it reads vLLM's.
	labelEngineType = "llm-d.ai/engine-type"
	// labelSidecar is an engine's own. llm-d must reach a decoder through its P/D sidecar, while
	// health checks must not: the sidecar answers /health itself, even for a dead engine.
	labelSidecar = "llm-d-sidecar-port"
	labelPool    = "kvregistry_pool"
	// labelEndpoint keeps the URL, of which llm-d has only the address and port.
	labelEndpoint = "kvregistry_endpoint"

	// maxLabelBytes bounds an engine's own labels, so that it cannot fill the file.
	maxLabelBytes = 4 << 10
)

var roles = map[engine.Role]string{engine.Prefill: "prefill", engine.Decode: "decode", engine.Both: "prefill-decode"}

type entry struct {
	Name      string            `yaml:"name"`
	Namespace string            `yaml:"namespace"`
	Address   string            `yaml:"address"`
	Port      string            `yaml:"port"`
	Labels    map[string]string `yaml:"labels"`
	RankIndex int               `yaml:"rankIndex"`
	// Rest holds the fields of someone else's entry that we do not know.
	Rest map[string]any `yaml:",inline"`
	// hasEvents says that llm-d may index the engine's cache. The file does not keep it.
	hasEvents bool
}

// identity is what llm-d tells entries apart by.
func (e entry) identity() string { return cmp.Or(e.Namespace, "default") + "/" + e.Name }

func (e entry) hostPort() string { return e.Address + ":" + e.Port }

func (e entry) equal(other entry) bool {
	return e.identity() == other.identity() && e.hostPort() == other.hostPort() && e.RankIndex == other.RankIndex &&
		maps.Equal(e.Labels, other.Labels)
}

func (e entry) owner() string { return feed.Recall(feed.Worker{}, e.Labels).Owner.Name }

func (e entry) listed() feed.Listed {
	return feed.Recall(feed.Worker{
		URL: cmp.Or(e.Labels[labelEndpoint], "http://"+e.hostPort()), Role: feed.RoleOf(roles, e.Labels[labelRole]),
		Pool: e.Labels[labelPool], Labels: enginesOwn(e.Labels),
	}, e.Labels)
}

// labelsOf returns the labels of a worker's entry, and the keys of those that do not fit.
func labelsOf(w feed.Worker, owner string) (labels map[string]string, dropped []string) {
	labels, dropped = fitLabels(enginesOwn(w.Labels))
	maps.Copy(labels, w.Mark(feed.Owner{Name: owner}))
	labels[labelRole], labels[labelEndpoint] = roles[w.Role], w.URL
	if w.Pool != "" {
		labels[labelPool] = w.Pool
	}
	if labels[labelEngineType] == "" && w.Connector == engine.SGLang {
		labels[labelEngineType] = "sglang"
	}
	return labels, dropped
}

// enginesOwn returns a copy without the labels that only the feed may set.
func enginesOwn(labels map[string]string) map[string]string {
	own := map[string]string{}
	maps.Copy(own, labels)
	for _, key := range append(feed.MarkLabels(), labelRole, labelPool, labelEndpoint) {
		delete(own, key)
	}
	return own
}

// fitLabels deletes all but the shortest labels, which are those that routing selects by.
func fitLabels(labels map[string]string) (kept map[string]string, dropped []string) {
	sizes := map[string]int{}
	for key, value := range labels {
		// The feed acts on these two, so they always stay.
		if key != labelSidecar && key != labelEngineType {
			sizes[key] = len(strconv.Quote(key)) + len(strconv.Quote(value))
		}
	}
	total := 0
	for _, key := range slices.SortedFunc(maps.Keys(sizes), func(a, b string) int { return cmp.Or(sizes[a]-sizes[b], cmp.Compare(a, b)) }) {
		total += sizes[key]
		if total > maxLabelBytes {
			delete(labels, key)
			dropped = append(dropped, key)
		}
	}
	return labels, dropped
}

// server is one engine whose DP ranks each have a port, and which its agent registers as NAME-dpRANK.
type server struct {
	name, host, sidecar string
	// portOfRank0 is where rank 0 would listen. A server's ranks need not start at 0.
	portOfRank0 int
}

func rankOf(w feed.Worker) (s server, rank int, ok bool) {
	i := strings.LastIndex(w.Name(), "-dp")
	if i < 0 || w.Labels[labelSidecar] == "" {
		return s, 0, false
	}
	rank, err := strconv.Atoi(w.Name()[i+len("-dp"):])
	at := addressOf(w.URL)
	return server{w.Name()[:i], at.Host, w.Labels[labelSidecar], at.Port - rank}, rank, err == nil
}

// firstRanks returns the rank that each server's sidecar serves on its own port. It serves the following ranks on
// the following ports. The written entries still show the first rank when the registry no longer does.
func firstRanks(engines []*engine.Summary, written map[boot]entry) map[server]int {
	first := map[server]int{}
	note := func(w feed.Worker, offset int) {
		if s, rank, ok := rankOf(w); ok {
			if known, seen := first[s]; !seen || rank-offset < known {
				first[s] = rank - offset
			}
		}
	}
	for _, e := range engines {
		note(feed.NewWorker(e), 0)
	}
	for _, e := range written {
		port, _ := strconv.Atoi(e.Port)
		if sidecar, err := strconv.Atoi(e.Labels[labelSidecar]); err == nil {
			note(e.listed().Worker, port-sidecar)
		}
	}
	return first
}

// portOf returns the port of the worker's sidecar, or else its own.
func portOf(w feed.Worker, firstRanks map[server]int) (string, error) {
	given, ok := w.Labels[labelSidecar]
	if !ok {
		return strconv.Itoa(addressOf(w.URL).Port), nil
	}
	base, err := strconv.ParseUint(given, 10, 16)
	port := int(base)
	if s, rank, ok := rankOf(w); ok {
		port += rank - firstRanks[s]
	}
	if err != nil || base == 0 || port > math.MaxUint16 {
		return "", fmt.Errorf("its label %s is %.20q: want a port from 1 to 65535", labelSidecar, given)
	}
	return strconv.Itoa(port), nil
}

func addressOf(url string) engine.HostPort {
	at, _ := (&engine.Spec{Endpoint: url}).EndpointAddress()
	return at
}
