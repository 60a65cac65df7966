package routers

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	llmdRoleLabel = "llm-d.ai/role"
	// llmdEngineLabel tells llm-d the names of an engine's metrics. Without it, it reads vLLM's.
	llmdEngineLabel = "llm-d.ai/engine-type"
	// llmdSidecarLabel is an engine's own. llm-d must reach a decoder through its P/D sidecar, while
	// health checks must not: the sidecar answers /health itself, even for a dead engine.
	llmdSidecarLabel = "llm-d-sidecar-port"
	llmdPoolLabel    = "kvregistry_pool"
	// labelEndpoint keeps the URL, of which llm-d has only the address and port.
	labelEndpoint = "kvregistry_endpoint"

	// llmdLabelBytes bounds an engine's own labels, so that it cannot fill the file.
	llmdLabelBytes = 4 << 10
)

var llmdRoles = map[engine.Role]string{engine.Prefill: "prefill", engine.Decode: "decode", engine.Both: "prefill-decode"}

// newLLMDEntry returns a target's entry, but for its address, and the keys of the labels that do not fit.
func newLLMDEntry(t Target, namespace, owner string) (e llmdEntry, dropped []string, err error) {
	labels, dropped := fitLabels(ownLabels(t.Labels))
	maps.Copy(labels, llmdLabels{llmdRoleLabel: llmdRoles[t.Role], labelOwner: owner, labelBoots: t.Boots.String(), labelEndpoint: t.URL})
	if t.Pool != "" {
		labels[llmdPoolLabel] = t.Pool
	}
	if labels[llmdEngineLabel] == "" && t.Connector == engine.SGLang {
		labels[llmdEngineLabel] = "sglang"
	}
	at, _ := (&engine.Spec{Endpoint: t.URL}).EndpointAddress()
	e = llmdEntry{Name: t.Boots[0].Name, Namespace: namespace, Port: strconv.Itoa(at.Port), Labels: labels}
	if given, ok := labels[llmdSidecarLabel]; ok {
		port, err := strconv.ParseUint(given, 10, 16)
		if err != nil || port == 0 {
			return e, nil, fmt.Errorf("its label %s is %.20q: want a port from 1 to 65535", llmdSidecarLabel, given)
		}
		e.Port = strconv.FormatUint(port, 10)
	}
	return e, dropped, nil
}

// target is the inverse of newLLMDEntry. Its Boots are nil if no feed wrote the entry.
func (e llmdEntry) target() Target {
	return Target{
		URL: e.Labels[labelEndpoint], Role: keyOf(llmdRoles, e.Labels[llmdRoleLabel]), Pool: e.Labels[llmdPoolLabel],
		Labels: ownLabels(e.Labels), Boots: parseBoots(e.Labels[labelBoots]),
	}
}

// ownLabels leaves out the labels that only the feed may set.
func ownLabels(labels map[string]string) map[string]string {
	own := maps.Clone(labels)
	for _, key := range []string{llmdRoleLabel, llmdPoolLabel, labelOwner, labelBoots, labelEndpoint} {
		delete(own, key)
	}
	return own
}

// fitLabels keeps the shortest labels, which are those that routing selects by, up to llmdLabelBytes.
func fitLabels(labels map[string]string) (kept llmdLabels, dropped []string) {
	sizes := map[string]int{}
	for key, value := range labels {
		// The feed acts on these two, so they always stay.
		if key != llmdSidecarLabel && key != llmdEngineLabel {
			sizes[key] = len(strconv.Quote(key)) + len(strconv.Quote(value))
		}
	}
	keys := slices.SortedFunc(maps.Keys(sizes), func(a, b string) int { return cmp.Or(cmp.Compare(sizes[a], sizes[b]), strings.Compare(a, b)) })
	kept, total := llmdLabels{}, 0
	maps.Copy(kept, labels)
	for _, key := range keys {
		total += sizes[key]
		if total > llmdLabelBytes {
			delete(kept, key)
			dropped = append(dropped, key)
		}
	}
	return kept, dropped
}
