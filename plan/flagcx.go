package plan

// flagCX is vllm-plugin-FL's FlagCXConnector, which copies like an older
// Mooncake connector and finds each rank at a base port plus its TP rank.
type flagCX struct{}

func (flagCX) check(p *pair) {
	p.checkMooncakeCopy()
	if !p.hybrid && p.misplacesHeads() {
		p.fail(ReplicatedHeads, p.tp(), "only one side exceeds model.kv_heads (%d), so flagcx would misplace heads", p.heads)
	}
	if p.p.PP > 1 || p.c.PP > 1 {
		p.fail(PPMismatch, p.pp(), "flagcx needs 1 on both")
	}
}

func (flagCX) link(p *pair) topology { return topology{stages: p.stages(), wiring: p.byHeads()} }

func (flagCX) route(r *request) error {
	if err := r.needSideChannel(); err != nil {
		return err
	}
	prefill, decode := r.vllm("fgx-", Concurrent)
	r.maskStopTokens()
	prefill["transfer_id"], decode["transfer_id"] = r.TransferID, r.TransferID
	decode["remote_host"], decode["remote_port"] = r.replica.Host, r.replica.Ports[sideChannel]
	decode["remote_tp_size"] = r.sizes.TP
	return nil
}
