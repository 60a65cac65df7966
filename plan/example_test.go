package plan_test

import (
	"fmt"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/plan"
)

func ExampleShare() {
	model := engine.Model{Name: "deepseek-v3", Layers: 61, MLA: new(true)}
	prefill := &engine.Spec{Role: engine.Prefill, Connector: engine.NIXL, Model: model, Parallel: engine.Parallel{TP: 4}}
	decode := &engine.Spec{Role: engine.Decode, Connector: engine.NIXL, Model: model, Parallel: engine.Parallel{TP: 2}}

	peers, err := plan.Share(prefill, decode, plan.Consumer, engine.Rank{TP: 1})
	if err != nil {
		fmt.Println(err)
		return
	}
	for _, peer := range peers {
		fmt.Println(peer.Rank, peer.Action, peer.Layers)
	}
	// Output:
	// (dp 0, pp 0, tp 2, pcp 0) transfer [0 61]
	// (dp 0, pp 0, tp 3, pcp 0) notify [0 61]
}
