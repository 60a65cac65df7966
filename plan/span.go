package plan

import "iter"

// A span is an arithmetic progression of ranks, so it is counted without being listed.
type span struct{ first, step, count int }

// between is every rank in [from, to).
func between(from, to int) span { return span{from, 1, to - from} }

// congruent is the ranks in [from, to) that equal residue modulo step.
func congruent(from, to, residue, step int) span {
	first := from + mod(residue-from, step)
	return span{first, step, ceilDiv(max(to-first, 0), step)}
}

func (s span) all() iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := range s.count {
			if !yield(s.first + i*s.step) {
				return
			}
		}
	}
}

func mod(a, b int) int { return (a%b + b) % b }

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// eitherDivides reports whether one size divides the other.
func eitherDivides(a, b int) bool { return a%b == 0 || b%a == 0 }
