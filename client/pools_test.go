package client_test

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/uuid"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestATableHasTheRegistrysPools(t *testing.T) {
	t.Parallel()
	c := enginetest.NewFleet(t, registrytest.Start(t, registrytest.Options{}).URL).Client
	for name, revision := range map[string]string{"a0": "a", "a1": "a", "b0": "b"} {
		spec := engine.Spec{Role: engine.Both, Model: engine.Model{Name: "m", Revision: revision}, Endpoint: "http://" + name, Workerless: true}
		_, err := c.Publish(t.Context(), name, &engine.Registration{BootID: uuid.NewString(), Lease: uuid.NewString(), TTLSeconds: engine.MaxTTL, Spec: spec})
		testkit.Check(t, err)
	}
	_, err := c.Cordon(t.Context(), "a1", engine.CordonRequest{})
	testkit.Check(t, err)
	for revision, want := range map[string]int{"": 2, "a": 1} {
		table := c.NewTable(client.TableOptions{Filter: client.Filter{Revision: revision}})
		defer table.Close()
		testkit.Check(t, table.Wait(t.Context()))
		local, _ := table.Pools()
		served, _, err := c.Pools(t.Context(), client.Filter{Revision: revision})
		testkit.Check(t, err)
		if diff := cmp.Diff(*served, local); diff != "" || len(local.Pools) != want || local.Pools[0].Size() != 1 {
			t.Errorf("revision %q has %+v: %s", revision, local, diff)
		}
	}
}
