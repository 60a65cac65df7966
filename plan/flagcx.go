package plan

// flagCX is vllm-plugin-FL's FlagCXConnector, which copies like an older
// Mooncake connector and finds each rank at a base port plus its TP rank.
type flagCX struct{}

func (flagCX) check(p *pair) {
	p.checkMooncakeCopy()
	if p.misplacesHeads() {
		p.refuseTP(ReplicatedHeads, "only one side exceeds model.kv_heads (%d), so flagcx would misplace heads", p.heads)
	}
	p.checkSingleStages()
}

func (flagCX) link(p *pair) topology { return topology{p.stages(), p.byHeads()} }

func (flagCX) route(r *request) error {
	if err := r.needSideChannel(); err != nil {
		return err
	}
	prefill, decode := r.vllm("fgx-", Concurrent)
	prefill["transfer_id"], decode["transfer_id"] = r.TransferID, r.TransferID
	decode["remote_host"], decode["remote_port"] = r.replica.Host, r.replica.Ports[sideChannel]
	decode["remote_tp_size"] = r.sizes.TP
	return nil
}
