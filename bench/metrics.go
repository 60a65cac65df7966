package main

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
)

// scrape is one reading of a server's Prometheus metrics.
type scrape struct {
	text string
	// err is the first failure, so that a missing series cannot pass for zero.
	err error
}

func scrapeOf(address string) *scrape {
	body, err := fetch(address, request(http.MethodGet, "/metrics", "", nil))
	return &scrape{string(body), err}
}

// sum adds up the series of a metric that have the label, which may be "".
func (s *scrape) sum(metric, label string) (total float64) {
	found := false
	for line := range strings.Lines(s.text) {
		rest, ok := strings.CutPrefix(strings.TrimSpace(line), metric)
		if !ok || strings.IndexAny(rest, "{ ") != 0 || !strings.Contains(rest, label) {
			continue
		}
		if value, err := strconv.ParseFloat(rest[strings.LastIndexByte(rest, ' ')+1:], 64); err == nil {
			total, found = total+value, true
		}
	}
	if !found && s.err == nil {
		s.err = fmt.Errorf("the metrics have no %s{%s}", metric, label)
	}
	return total
}

// metric adds up all the series of one metric.
func metric(address, name string) (float64, error) {
	s := scrapeOf(address)
	total := s.sum(name, "")
	return total, s.err
}
