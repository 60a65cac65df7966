package plan

// equalShards is the wiring of two engines with one DCP size, which is 1 for
// plain tensor parallelism.
//
// The publishers of a stage are numbered so that publisher i holds DCP shard
// i % dcp. The TP mapping cuts both stages into as many blocks as the smaller
// TP size: block b is `width` publishers and `fanOut` consumer workers.
type equalShards struct {
	tp, pcp, dcp int
	// heads is the number of distinct KV heads, or 0 if no two TP ranks are known to share one.
	heads         int
	width, fanOut int
}

// byHeads is the wiring of plain tensor parallelism.
func (p *pair) byHeads() equalShards { return p.byShards(1, 1) }

func (p *pair) byShards(pcp, dcp int) equalShards {
	w := equalShards{tp: p.p.TP, pcp: pcp, dcp: dcp, heads: p.heads, fanOut: max(1, p.c.TP/p.p.TP)}
	if p.hybrid { // Every TP rank has its own part of the state, so none is a mere copy.
		w.heads = 0
	}
	w.width = max(1, p.p.TP/p.c.TP) * w.perTP()
	return w
}

// perTP is the number of publishers with one TP rank.
func (w equalShards) perTP() int { return min(w.pcp, w.dcp) }

func (w equalShards) index(s slot) int {
	if w.dcp < w.pcp {
		return s.tp*w.dcp + (s.tp*w.pcp+s.pcp)%w.dcp
	}
	return s.tp*w.pcp + s.pcp
}

func (w equalShards) slot(i int) slot {
	tp := i / w.perTP()
	return slot{tp, mod(i-tp*w.pcp, w.dcp)}
}

// holders is the publishers that have a consumer worker's shard: those of its
// block, or else the one in the DCP group where that block starts.
func (w equalShards) holders(consumer int) span {
	from := consumer / w.fanOut * w.width
	if own := congruent(from, from+w.width, consumer, w.dcp); own.count > 0 {
		return own
	}
	return span{from - from%w.dcp + consumer%w.dcp, 1, 1}
}

// readers is the inverse of holders. It is empty for a spare publisher.
func (w equalShards) readers(i int) span {
	from, to := i/w.width, i/w.width+1
	if w.width < w.dcp {
		// A publisher serves its shard to a run of blocks, which ends where the
		// run of the same shard in the next DCP group begins.
		firstBlock := func(i int) int { return min(ceilDiv(i-i%w.dcp, w.width), i/w.width) }
		from, to = firstBlock(i), firstBlock(i+w.dcp)
	}
	return congruent(from*w.fanOut, to*w.fanOut, i, w.dcp)
}

// spares lists the publishers that nobody reads and this consumer worker notifies.
func (w equalShards) spares(consumer int) (spare []slot) {
	// With a consumer worker for each publisher of every DCP group, all are read.
	if consumer%w.fanOut != 0 || w.dcp%w.width == 0 && w.fanOut >= w.width {
		return nil
	}
	from := consumer / w.fanOut * w.width
	for i := from; i < from+w.width; i++ {
		if w.readers(i).count == 0 {
			spare = append(spare, w.slot(i))
		}
	}
	return spare
}

func (w equalShards) producers(consumer int) []slot {
	slots := w.spares(consumer)
	for i := range w.holders(consumer).all() {
		slots = append(slots, w.slot(i))
	}
	return slots
}

func (w equalShards) fanIn(consumer int) int {
	if w.fanOut == 1 && w.width >= w.dcp {
		return w.width // It reads or notifies its whole block.
	}
	return w.holders(consumer).count + len(w.spares(consumer))
}

func (w equalShards) consumers(producer slot) span {
	i := w.index(producer)
	if readers := w.readers(i); readers.count > 0 {
		return readers
	}
	return span{i / w.width * w.fanOut, 1, 1}
}

func (w equalShards) duty(producer slot, consumer int) Duty {
	i := w.index(producer)
	spare := i%w.dcp != consumer%w.dcp
	if spare || i > w.holders(consumer).first && w.head(i-w.dcp) == w.head(i) {
		return Duty{Action: ActionNotify}
	}
	return Duty{Action: ActionTransfer}
}

// head is a publisher's first KV head.
func (w equalShards) head(i int) int {
	tp := i / w.perTP()
	if w.heads == 0 {
		return tp
	}
	return tp * w.heads / w.tp
}

// unequalShards is the wiring of a producer whose every publisher holds another
// shard of an MLA cache. Two workers share tokens when their ranks are equal
// modulo the smaller DCP size.
type unequalShards struct {
	shards, consumerTP, period int
	// alongPCP says that the producer's shards are its PCP ranks, not its TP ranks.
	alongPCP bool
}

func (w unequalShards) producers(consumer int) []slot {
	slots := make([]slot, 0, w.fanIn(consumer))
	for shard := range congruent(0, w.shards, consumer, w.period).all() {
		if w.alongPCP {
			slots = append(slots, slot{pcp: shard})
		} else {
			slots = append(slots, slot{tp: shard})
		}
	}
	return slots
}

func (w unequalShards) fanIn(int) int { return w.shards / w.period }

func (w unequalShards) consumers(producer slot) span {
	return congruent(0, w.consumerTP, producer.tp+producer.pcp, w.period)
}

func (unequalShards) duty(slot, int) Duty { return Duty{Action: ActionTransfer} }
