package main

import (
	"math"
	"strconv"

	"github.com/dustin/go-humanize"
)

func count[N int | int64 | float64](n N) string { return humanize.Comma(int64(math.Round(float64(n)))) }

// digits keeps three significant digits, and all that are before the point.
func digits(x float64) string {
	switch abs := math.Abs(x); {
	case abs >= 99.95:
		return count(x)
	case abs >= 9.995:
		return strconv.FormatFloat(x, 'f', 1, 64)
	default:
		return strconv.FormatFloat(x, 'f', 2, 64)
	}
}

func span(seconds float64) string { return inUnits(seconds*1e9, 1000, "ns", "µs", "ms", "s") }

func size(bytes float64) string { return inUnits(bytes, 1024, "B", "KiB", "MiB", "GiB") }

func inUnits(x, step float64, units ...string) string {
	for ; math.Abs(x) >= step && len(units) > 1; x /= step {
		units = units[1:]
	}
	return digits(x) + " " + units[0]
}
