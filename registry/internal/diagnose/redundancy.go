package diagnose

import (
	"cmp"
	"fmt"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/etcd"
	"github.com/kvregistry/kvregistry/registry/internal/store"
)

// LostReplicas returns a finding for each replica that ended without saying so, and that no other has replaced.
func LostReplicas(roster []store.Replica, now time.Time) (findings []engine.Finding) {
	left := 0
	for _, r := range roster {
		if r.LostAt.IsZero() {
			left++
		}
	}
	for _, r := range roster {
		if r.LostAt.IsZero() {
			continue
		}
		severity := engine.SeverityWarning
		if left > 1 && now.Sub(r.LostAt) > recently {
			severity = engine.SeverityInfo
		}
		findings = append(findings, engine.Finding{
			Code: replicaLost, Severity: severity, Since: r.LostAt,
			Detail: fmt.Sprintf("the replica %s has died or lost etcd, which leaves %d of %d",
				cmp.Or(r.Name, "with no name"), left, len(roster)),
			Advice: "Start it again, or another in its place. One that SIGTERM stops is no finding, and this one is forgotten after a day.",
		})
	}
	return findings
}

// LostMembers returns the finding for a census of etcd that is short.
func LostMembers(census etcd.Census, since time.Time) engine.Finding {
	return engine.Finding{
		Code: memberLost, Severity: engine.SeverityWarning, Since: since,
		Detail: fmt.Sprintf("etcd at %s does not answer or has no leader. %d of %d members do, and a quorum takes %d",
			FirstFew(census.Silent, len(census.Silent)), census.Answering, census.Voters, census.Voters/2+1),
		Advice: "Start that member again. If it is gone for good, take it out of the cluster with `etcdctl member remove`.",
	}
}
