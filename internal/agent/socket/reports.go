package socket

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/kvregistry/kvregistry/engine"
)

// Key tells apart the engines that one command runs, side by side or one after the other.
type Key struct {
	// PortOffset is added to the endpoint's port. It is 0 but for vLLM's multi-port DP.
	PortOffset int `json:"port_offset"`
	// Switches counts SGLang's switches of role. Each needs a new boot.
	Switches int `json:"switches"`
}

// Checkpoint says which weights the engine has loaded.
type Checkpoint struct {
	Model       string `json:"model"`
	Revision    string `json:"revision"`
	LoadFormat  string `json:"load_format"`
	DownloadDir string `json:"download_dir"`
}

// Engine is what the plug-ins know of one engine.
type Engine struct {
	Key
	// Spec is not normalized, and has neither an endpoint nor model.weights. A bootstrap server without a host is on the endpoint's.
	Spec       engine.Spec     `json:"spec"`
	Workers    []engine.Worker `json:"workers"`
	Checkpoint Checkpoint      `json:"checkpoint"`
	// MultiPort says that each DP rank is an engine at a port of its own, and DPRank which one this is.
	MultiPort bool `json:"multi_port"`
	DPRank    int  `json:"dp_rank"`
}

// Report is what one process says: its part of an engine, or in Stock why its plug-in is off,
// or which peers of the engine Asker it cannot shake hands with.
type Report struct {
	Engine
	Stock       string               `json:"stock"`
	Asker       string               `json:"asker"`
	Unreachable []engine.Unreachable `json:"unreachable"`
}

// Reported joins the reports of the node's processes. Its slices and maps must not be modified.
type Reported struct {
	// Stock has a warning for each cause that has turned a plug-in off. It never empties again.
	Stock []string
	// Engines are those of the latest switch of role, by PortOffset, with their workers in rank order.
	// There are none once Stock has a cause, since start-up is all or nothing.
	Engines []Engine
}

// reports keeps the latest report of each open connection.
type reports struct {
	changed signal

	mu       sync.Mutex
	stock    []string
	open     map[*http.Request]*Engine
	switches int
	failures map[*http.Request]*Report
}

func newReports(changed signal) *reports {
	return &reports{changed: changed, open: map[*http.Request]*Engine{}, failures: map[*http.Request]*Report{}}
}

// Reported returns what the plug-ins have reported so far.
func (r *reports) Reported() Reported {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.stock) > 0 {
		return Reported{Stock: slices.Clone(r.stock)}
	}
	byOffset := map[int]Engine{}
	for _, part := range r.open {
		if part.Switches == r.switches {
			whole := *part
			whole.Workers = slices.Concat(byOffset[part.PortOffset].Workers, part.Workers)
			byOffset[part.PortOffset] = whole
		}
	}
	engines := slices.SortedFunc(maps.Values(byOffset), func(a, b Engine) int { return cmp.Compare(a.PortOffset, b.PortOffset) })
	for _, e := range engines {
		layout := e.Spec.Parallel.WithDefaults()
		slices.SortFunc(e.Workers, func(a, b engine.Worker) int { return cmp.Compare(layout.Index(a.Rank), layout.Index(b.Rank)) })
	}
	return Reported{Engines: engines}
}

func (r *reports) failedHandshakes(asker string) (found []engine.Unreachable) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, report := range r.failures {
		if report.Asker == asker {
			found = append(found, report.Unreachable...)
		}
	}
	return found
}

// receive reads one process's reports. The kernel closes the connection when that process
// ends, so its ranks need no heartbeat, and nothing depends on its GIL.
func (r *reports) receive(w http.ResponseWriter, req *http.Request) error {
	defer r.change(func() { delete(r.open, req); delete(r.failures, req) })
	for stream := jsontext.NewDecoder(req.Body, jsontext.AllowInvalidUTF8(true)); ; {
		value, err := stream.ReadValue()
		if _, malformed := errors.AsType[*jsontext.SyntacticError](err); err != nil && (!malformed || errors.Is(err, io.ErrUnexpectedEOF)) {
			w.WriteHeader(http.StatusNoContent)
			return nil
		}
		var report Report
		if err == nil {
			err = json.Unmarshal(value, &report, jsontext.AllowInvalidUTF8(true))
		}
		if err != nil {
			r.change(func() { r.turnOff(asStock("the agent cannot read its report (%v): install one release of both", err)) })
			return engine.Errorf(engine.CodeInvalid, "%v", err)
		}
		r.change(func() { r.take(req, &report) })
	}
}

func (r *reports) change(edit func()) {
	r.mu.Lock()
	edit()
	r.mu.Unlock()
	r.changed.fire()
}

// The methods below need r.mu.

func (r *reports) take(from *http.Request, report *Report) {
	if report.Stock != "" {
		r.turnOff(report.Stock)
		return
	}
	if report.Asker != "" {
		r.failures[from] = report
		return
	}
	r.open[from], r.switches = &report.Engine, max(r.switches, report.Switches)
	for _, other := range r.open {
		if other.Key == report.Key && !reflect.DeepEqual(other.Spec, report.Spec) {
			r.turnOff(asStock("its ranks report different specs"))
		}
	}
}

func (r *reports) turnOff(why string) {
	why = clip(why, engine.MaxReason)
	if len(r.stock) < engine.MaxWarnings && !slices.Contains(r.stock, why) {
		r.stock = append(r.stock, why)
	}
}

func clip(text string, bytes int) string {
	return strings.ToValidUTF8(text[:min(len(text), bytes)], "")
}

func asStock(format string, args ...any) string {
	return "kvregistry's plug-in is off, and the engine runs as stock: " + fmt.Sprintf(format, args...)
}
