package admission

// heldPerFree gives a namespace that is alone seven eighths of a limit.
const heldPerFree = 7

// Fits reports whether a namespace that holds some of a resource may take more.
// It may hold seven times as much as it leaves free. So the resource never runs
// out for a namespace that holds little, and busy ones tend towards equal shares.
func Fits(held, more, free int64) bool { return (held+more)/heldPerFree < free-more }

// tally counts by namespace, and keeps no entry for those that hold nothing.
type tally map[string]int64

func (t tally) add(namespace string, n int64) {
	t[namespace] += n
	if t[namespace] == 0 {
		delete(t, namespace)
	}
}
