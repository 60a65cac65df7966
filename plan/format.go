package plan

import (
	"slices"
	"strings"
)

// blocksDiffer reports whether both sides give a block size, and not the same one.
func (p *pair) blocksDiffer() bool { return differ(p.producer.KV.BlockSize, p.consumer.KV.BlockSize) }

func (p *pair) checkEqualBlocks() {
	if p.blocksDiffer() {
		p.fail(KVMismatch, p.blocks(), "%s needs them equal", p.name)
	}
}

// layoutName gives vLLM's older layout names their present spelling.
func layoutName(layout string) string {
	layout = strings.ToUpper(layout)
	switch layout {
	case "HND":
		return "LBHNC"
	case "NHD":
		return "LBNHC"
	}
	return layout
}

// interleavesHeads reports whether a layout is one of vLLM's in which a
// block's share of one head is not a plain slice of that block.
func interleavesHeads(layout string) bool {
	return slices.Contains([]string{"LBNHC", "LHBNC", "BLNHC", "BHLNC"}, layoutName(layout))
}

// scattersBlocks reports whether a layout is one of vLLM's in which the heads of a block lie apart.
func scattersBlocks(layout string) bool {
	return slices.Contains([]string{"LHBNC", "BHLNC"}, layoutName(layout))
}

// packsLayers reports whether a layout is one of vLLM's in which a block spans all layers.
func packsLayers(layout string) bool {
	return slices.Contains([]string{"BLHNC", "BLNHC", "BHLNC"}, layoutName(layout))
}

func (p *pair) layoutsDiffer() bool {
	return differ(layoutName(p.producer.KV.Layout), layoutName(p.consumer.KV.Layout))
}

// ordersDiffer reports whether the two layouts are known to put a block's bytes in other orders.
func (p *pair) ordersDiffer() bool {
	return !p.mla && p.layoutsDiffer() && p.severalHeads(min(p.p.TP, p.c.TP)) &&
		interleavesHeads(p.producer.KV.Layout) != interleavesHeads(p.consumer.KV.Layout)
}

// checkLayouts is for connectors that copy blocks without converting their layout.
// splitsHeads says that some block is divided by head between workers.
func (p *pair) checkLayouts(report func(string, subject, string, ...any), splitsHeads bool) {
	switch {
	case p.mla:
	case p.layoutsDiffer():
		report(KVMismatch, p.layouts(), "%s needs them equal", p.name)
	case splitsHeads && (interleavesHeads(p.producer.KV.Layout) || interleavesHeads(p.consumer.KV.Layout)):
		report(KVMismatch, p.layouts(), "between tp %d and tp %d, %s needs each head contiguous, as in HND (LBHNC)", p.p.TP, p.c.TP, p.name)
	}
}
