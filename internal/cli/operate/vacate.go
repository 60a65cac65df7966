package operate

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// CheckVacated returns an error unless the cordons of the hosts in c's namespace, or in every one, cover all that is known to
// run on those machines. What follows a wait is often a reboot, so a host of which nothing is known is an error too.
func CheckVacated(ctx context.Context, c *client.Client, hosts []string, everywhere bool) error {
	engines, err := everyEngine(ctx, c)
	if err != nil {
		return err
	}
	cordoned := func(namespace string) bool { return everywhere || namespace == c.Namespace() }
	var problems []error
	for _, host := range hosts {
		problems = append(problems, checkHost(cordoned, host, engines)...)
	}
	return errors.Join(problems...)
}

// everyEngine lists all namespaces that the token may read.
func everyEngine(ctx context.Context, c *client.Client) (engines []engine.Summary, err error) {
	known, _, err := c.Namespaces(ctx)
	if err != nil {
		return nil, err
	}
	for _, namespace := range known.Namespaces {
		list, _, err := c.In(namespace.Name).List(ctx, client.ListQuery{State: "all"})
		if err != nil {
			return nil, err
		}
		engines = append(engines, list.Engines...)
	}
	return engines, nil
}

func checkHost(cordoned func(namespace string) bool, host string, engines []engine.Summary) (problems []error) {
	aliases := []string{host}
	for i := range engines {
		for _, node := range engines[i].Nodes {
			if slices.Contains(node.Hosts(), host) {
				aliases = append(aliases, node.Hosts()...)
			}
		}
	}
	isAlias := func(other string) bool { return slices.Contains(aliases, other) }
	known := false
	for i := range engines {
		s := &engines[i]
		// Only a dialled address counts as an alias, since machines can share one on a private bridge.
		at, listens := host, s.ListenHosts()
		if !slices.Contains(s.AllHosts(), host) {
			j := slices.IndexFunc(listens, isAlias)
			if j < 0 {
				continue
			}
			at = listens[j]
		}
		switch {
		case s.State == engine.Down:
			known = known || s.EndedForGood()
		case cordoned(s.Namespace) && at == host, s.Work == engine.Idle:
			known = true
		default:
			problems = append(problems, fmt.Errorf("%s of namespace %s also runs on %s: `kvregistry cordon -n %[2]s %[4]s --wait` drains it",
				s.Name, s.Namespace, host, at))
		}
	}
	if !known && len(problems) == 0 {
		problems = append(problems, fmt.Errorf("no live engine is known on %s, so nobody can tell that it has no work: "+
			"`kvregistry describe` shows how an engine spells its hosts", host))
	}
	return problems
}
