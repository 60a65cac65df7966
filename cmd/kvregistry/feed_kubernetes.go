package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/internal/feed"
	"github.com/kvregistry/kvregistry/internal/feed/kubernetes"
)

// kubernetesFeed holds what only `feed kubernetes` has.
type kubernetesFeed struct {
	kubernetes.Options
	cmd *cobra.Command
}

func addKubernetesFlags(cmd *cobra.Command) *kubernetesFeed {
	k := &kubernetesFeed{Options: kubernetes.Options{RelabelAfter: kubernetes.RelabelAfter}, cmd: cmd}
	cmd.Flags().BoolVar(&k.FollowCordons, "follow-cordons", false, "for kubernetes, take out the engines on nodes that kubectl has cordoned")
	return k
}

// prepare finds the cluster, and adds its default namespace to arguments that name none.
func (k *kubernetesFeed) prepare(args []string) (_ []string, err error) {
	if len(args) == 0 || args[0] != "kubernetes" {
		if k.FollowCordons {
			return nil, errors.New("--follow-cordons is only for feed kubernetes")
		}
		return args, nil
	}
	if len(args) > 2 {
		return nil, errors.New("want the Kubernetes namespaces as one argument, with commas")
	}
	for flag, why := range map[string]string{
		"role": "one feed labels both sides", "owner": "a pod shows no owner", "api-key": "it calls no router",
	} {
		if k.cmd.Flags().Changed(flag) {
			return nil, fmt.Errorf("feed kubernetes takes no --%s, as %s", flag, why)
		}
	}
	var own string
	k.Cluster, own, err = kubernetes.FindCluster()
	return append(args, own)[:2], err
}

func (k *kubernetesFeed) open(namespaces string, c *client.Client, o *feed.Options) (feed.Router, error) {
	for namespace := range strings.SplitSeq(namespaces, ",") {
		k.Namespaces = append(k.Namespaces, strings.TrimSpace(namespace))
	}
	k.Config, k.Registry, k.OnFailedCall, k.Log = o.Config, c, o.Metrics.CountFailedCall, o.Log
	return kubernetes.New(k.Options)
}
