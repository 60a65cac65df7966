package etcd

import (
	"context"
	"sync"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
)

// Census is what the endpoints of an external etcd say, each asked alone.
type Census struct {
	// Voters counts the cluster's voting members, and Answering those that answered and have a leader.
	Voters, Answering int
	// Silent are the endpoints that did not.
	Silent []string
}

// Census dials only the configured endpoints, as the addresses that members advertise may be on another network.
// It is empty with fewer than two, where an answer or its lack says nothing of redundancy.
func (c *Conn) Census(ctx context.Context) (census Census) {
	if c.client == nil || len(c.client.Endpoints()) < 2 {
		return census
	}
	ctx, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), c.Timeouts.Probe)
	defer cancel()
	endpoints := c.client.Endpoints()
	replies := make([]*pb.MemberListResponse, len(endpoints))
	var asking sync.WaitGroup
	for i, endpoint := range endpoints {
		asking.Go(func() {
			if conn, err := c.client.Dial(endpoint); err == nil {
				defer conn.Close()
				replies[i], _ = pb.NewClusterClient(conn).MemberList(ctx, &pb.MemberListRequest{}) // Nil stands for any failure.
			}
		})
	}
	asking.Wait()
	answered := map[uint64]bool{}
	var members []*pb.Member
	for i, reply := range replies {
		if reply == nil {
			census.Silent = append(census.Silent, endpoints[i])
		} else {
			answered[reply.Header.MemberId], members = true, reply.Members
		}
	}
	for _, m := range members {
		if !m.IsLearner {
			census.Voters++
		}
		if !m.IsLearner && answered[m.ID] {
			census.Answering++
		}
	}
	return census
}

// Short reports whether a member is missing. The endpoint of one that was removed from the cluster may stay silent.
func (c Census) Short() bool { return len(c.Silent) > 0 && c.Answering < c.Voters }
