package main

import (
	"bytes"
	"fmt"
	"net/http"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

// metric adds up the series of a server's counter or gauge. A missing metric is an error, and not zero.
func metric(address, name string) (total float64, err error) {
	body, err := fetch(address, request(http.MethodGet, "/metrics", "", nil))
	if err != nil {
		return 0, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(body))
	if err != nil {
		return 0, err
	}
	if families[name] == nil {
		return 0, fmt.Errorf("the metrics have no %s", name)
	}
	for _, series := range families[name].GetMetric() {
		total += series.GetCounter().GetValue() + series.GetGauge().GetValue()
	}
	return total, nil
}
