package api

import (
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/api/internal/wire"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry"
)

func (s *Server) targets(c *call) error {
	engines, freshness, err := s.engines(c)
	if err != nil {
		return err
	}
	if !freshness.Settled {
		// Prometheus keeps its last list on an error, and would take a short one at its word.
		return engine.Errorf(engine.CodeUnavailable, "the registry is not settled, so live engines may be missing: keep the last list")
	}
	return s.reply(c, targetGroups(engines))
}

// targetGroups lists each endpoint once, under the first name that has it.
func targetGroups(engines []registry.Engine) (groups []wire.TargetGroup) {
	seen := map[string]bool{}
	for _, listed := range engines {
		e := listed.Summary()
		addr, ok := e.EndpointAddress()
		target := net.JoinHostPort(addr.Host, strconv.Itoa(addr.Port))
		// Prometheus scrapes an address, whatever the scheme and path of its endpoints.
		endpoint := engine.CanonicalEndpoint("http://" + target)
		if !ok || seen[endpoint] || e.EndpointTaken() {
			continue
		}
		seen[endpoint] = true
		const meta = "__meta_kvregistry_"
		labels := map[string]string{
			meta + "namespace": e.Namespace, meta + "engine": e.Name, meta + "boot_id": e.BootID, meta + "state": string(e.State),
			meta + "role": string(e.Role), meta + "connector": string(e.Connector), meta + "model": e.Model.Name,
			meta + "revision": e.Model.Revision,
		}
		if strings.HasPrefix(strings.ToLower(e.Endpoint), "https:") {
			labels["__scheme__"] = "https"
		}
		for _, key := range slices.Sorted(maps.Keys(e.Labels)) {
			labels[meta+"label_"+strings.Map(labelRune, key)] = e.Labels[key]
		}
		groups = append(groups, wire.TargetGroup{Targets: []string{target}, Labels: labels})
	}
	return groups
}

func labelRune(r rune) rune {
	if 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' {
		return r
	}
	return '_'
}
