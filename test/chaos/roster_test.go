package chaos

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
	"github.com/kvregistry/kvregistry/internal/testkit/testcluster"
)

// story lists a namespace's events by engine and kind. It is empty while the registry is away.
func (r *rig) story(c *client.Client) (story string, events []engine.FleetEvent) {
	page, _, err := c.FleetEvents(r.ctx, client.FleetEventQuery{})
	if err != nil {
		return "", nil
	}
	for _, e := range page.Events {
		story += strings.TrimSpace(fmt.Sprint(e.Engine, " ", e.Kind)) + "; "
	}
	return story, page.Events
}

func (r *rig) awaitStory(c *client.Client, want string) (events []engine.FleetEvent) {
	r.t.Helper()
	var got string
	defer func() { r.t.Log("the events are:", got) }()
	eventually(r.t, "the events are: "+want, func() bool {
		got, events = r.story(c)
		return got == want
	})
	return events
}

// awaitOwnFindings waits until the registry's findings about itself have these codes, and returns their details.
func (r *rig) awaitOwnFindings(c *client.Client, want string) (details string) {
	r.t.Helper()
	eventually(r.t, "the findings are: "+want, func() bool {
		found, _, err := c.Findings(r.ctx)
		if err != nil {
			return false
		}
		var codes []string
		details = ""
		for _, f := range found.Findings {
			if strings.HasSuffix(f.Code, "_lost") && f.Severity == engine.SeverityWarning {
				codes, details = append(codes, f.Code), details+f.Detail
			}
		}
		return strings.Join(codes, " ") == want
	})
	return details
}

func (r *rig) rosteredReplica(flags ...string) (*testcluster.Replica, *client.Client) {
	replica, c := r.replica(flags...)
	r.awaitLog(replica, "joined the roster")
	return replica, c
}

func TestAnOutageOfTheRegistryIsOneEventAndNoEnginesEnd(t *testing.T) {
	r := newRig(t, testcluster.Options{Members: 1})
	replica, c := r.rosteredReplica("--settle", "15s")
	boot := newBoot(1, 5)
	r.register(c, "lives", boot)
	r.publish(c, "dies", newBoot(1, 5))
	began := time.Now()
	replica.Kill()
	eventually(t, "the leases have lapsed", func() bool { return r.keys("view/lease/") == 0 })
	back := time.Now().Truncate(time.Millisecond)
	r.must(replica.Resume(r.ctx))
	r.await(c, "lives", boot)
	outage := r.awaitStory(c, "lives started; dies started; outage; dies ended; ")[2]
	if outage.At.After(began) || outage.Until.Before(back) {
		t.Errorf("the registry was off from %v to %v, and says %+v", began, back, outage)
	}
}

func TestAnOutageOfEtcdIsRecordedOnceAndThatOfOneReplicaNotAtAll(t *testing.T) {
	r := newRig(t, testcluster.Options{Members: 1})
	_, c := r.rosteredReplica()
	second, other := r.rosteredReplica()
	staleFor := func(c *client.Client, seconds float64) {
		eventually(t, "the replica is stale", func() bool { return r.status(c).StaleSeconds > seconds })
	}
	second.Cut()
	staleFor(other, 6)
	r.awaitOwnFindings(c, "replica_lost")
	for _, link := range second.Links {
		link.Heal()
	}
	r.awaitOwnFindings(other, "")
	r.publish(other, "p", newBoot(1, longTTL))
	r.awaitStory(c, "p started; ")

	r.KillEtcd()
	staleFor(c, 6)
	r.must(r.StartEtcd(r.ctx))
	for _, c := range []*client.Client{c, other} {
		r.awaitStory(c, "p started; outage; ")
		r.awaitOwnFindings(c, "")
	}

	r.KillEtcd()
	r.must(r.Wipe())
	r.must(r.StartEtcd(r.ctx))
	eventually(t, "the loss is named", func() bool {
		story, events := r.story(other)
		return story == "outage; " && strings.Contains(events[0].Reason, "lost its data")
	})
}

func TestALostReplicaAndALostMemberAreFindingsAndAStopIsNone(t *testing.T) {
	r := newRig(t, testcluster.Options{})
	_, c := r.rosteredReplica()
	second, _ := r.rosteredReplica()
	second.Kill()
	if details := r.awaitOwnFindings(c, "replica_lost"); !strings.Contains(details, "leaves 1 of 2") {
		t.Error(details)
	}
	third := registrytest.Start(t, registrytest.Options{EtcdEndpoints: []string{r.Members[0].Addr}})
	r.awaitOwnFindings(c, "")
	third.Stop()
	eventually(t, "one replica is left", func() bool { return r.status(c).Replicas == 1 })

	// It comes later than a finding for the stopped replica would.
	lost := r.Members[2]
	lost.Kill()
	if details := r.awaitOwnFindings(c, "etcd_member_lost"); !strings.Contains(details, "2 of 3 members") {
		t.Error(details)
	}
	members, err := r.Members[0].Client.MemberList(r.ctx)
	r.must(err)
	for _, m := range members.Members {
		if m.Name == lost.Name {
			eventually(t, "the member is removed", func() bool {
				_, err := r.Members[0].Client.MemberRemove(r.ctx, m.ID)
				return err == nil
			})
		}
	}
	r.awaitOwnFindings(c, "")
}
