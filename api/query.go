package api

import (
	"cmp"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/registry"
)

const maxWait = time.Minute

// query reads a request's parameters. An empty one counts as absent, unless it picks
// out engines. The first error is kept in err, to be checked once all are read.
type query struct {
	values url.Values
	err    error
	// refreshed says that the view has been brought up to date for this request.
	refreshed bool
}

func paramSet(names string) []string { return slices.Sorted(strings.FieldsSeq(names)) }

func (q *query) parse(raw string, known []string) (err error) {
	if raw == "" {
		return nil
	}
	q.values, err = url.ParseQuery(raw)
	if err != nil {
		return engine.Errorf(engine.CodeInvalid, "the query string is malformed (%.200s): percent-encode its values", err.Error())
	}
	for name, values := range q.values {
		if !slices.Contains(known, name) {
			return engine.Errorf(engine.CodeInvalid, "%.140q is not a parameter of this route, which takes %v", name, known)
		}
		if len(values) > 1 && name != "label" && name != "state" && name != "kind" {
			return engine.Errorf(engine.CodeInvalid, "%s is given %d times: give it once", name, len(values))
		}
	}
	return nil
}

func (q *query) keep(err error) {
	if q.err == nil {
		q.err = err
	}
}

func (q *query) reject(name, value, want string) {
	q.keep(engine.Errorf(engine.CodeInvalid, "%s is %.140q: want %s", name, value, want))
}

func (q *query) text(name string) string { return q.values.Get(name) }

// enum returns one of the options, in any letter case; the first is the default.
func (q *query) enum(name string, options ...string) string {
	value := strings.ToLower(q.text(name))
	if value == "" {
		return options[0]
	}
	if !slices.Contains(options, value) {
		q.reject(name, q.text(name), strings.Join(options, " or "))
	}
	return value
}

func (q *query) flag(name string) bool { return q.enum(name, "false", "true") == "true" }

func (q *query) name(param string, required bool) string {
	value := q.text(param)
	if value != "" || required {
		q.keep(engine.CheckName(param, value))
	}
	return value
}

func (q *query) bootID() string {
	if q.text("boot_id") == "" {
		return ""
	}
	id, err := engine.ParseUUID("boot_id", q.text("boot_id"))
	q.keep(err)
	return id
}

func (q *query) rank(axis string, absent int) int {
	value := q.text(axis)
	if value == "" {
		return absent
	}
	n, err := strconv.ParseUint(value, 10, 31)
	if err != nil {
		q.reject(axis, value, "a rank: a whole number from 0")
	}
	return int(n)
}

func (q *query) exitCode() *int {
	value := q.text("exit_code")
	if value == "" {
		return nil
	}
	n, err := strconv.Atoi(value)
	if err != nil {
		q.reject("exit_code", value, "a whole number")
	}
	return &n
}

// host refuses an empty value, which is likely an unset shell variable.
func (q *query) host() string {
	if !q.values.Has("host") {
		return ""
	}
	host, err := engine.ParseHost("host", q.text("host"))
	q.keep(err)
	return host
}

func (q *query) time(name string) time.Time {
	value := q.text(name)
	t, err := time.Parse(time.RFC3339, strings.ToUpper(value)) // RFC 3339 allows a lower-case T and Z.
	if err != nil && value != "" {
		q.reject(name, value, `a time in RFC 3339, such as 2026-01-31T03:00:00Z, with any "+" written as %2B`)
	}
	return t
}

func (q *query) limit(most int) int {
	value := cmp.Or(q.text("limit"), strconv.Itoa(most))
	n, err := strconv.Atoi(value)
	if err != nil || n < 1 || n > most {
		q.reject("limit", value, "a number from 1 to "+strconv.Itoa(most))
	}
	return n
}

func (q *query) eventKinds() (kinds []engine.FleetEventKind) {
	for name := range strings.SplitSeq(strings.Join(q.values["kind"], ","), ",") {
		if kind := engine.FleetEventKind(strings.ToLower(name)); slices.Contains(engine.FleetEventKinds(), kind) {
			kinds = append(kinds, kind)
		} else if name != "" {
			q.reject("kind", name, fmt.Sprint("some of ", engine.FleetEventKinds()))
		}
	}
	return kinds
}

func (q *query) consistency() registry.Consistency {
	return registry.Consistency(q.enum("consistency", "fresh", "cached") == "cached" || q.refreshed)
}

func (q *query) lookupOptions() registry.LookupOptions {
	return registry.LookupOptions{Consistency: q.consistency(), BootID: q.bootID(), Version: q.text("version"), Wait: q.wait()}
}

func (q *query) projection() registry.Projection {
	if q.flag("lean") {
		return registry.Lean
	}
	return registry.Full
}

func (q *query) wait() time.Duration {
	value := cmp.Or(q.text("wait"), "0")
	wait, err := time.ParseDuration(value)
	if err != nil {
		wait, err = time.ParseDuration(value + "s")
	}
	if err != nil || wait < 0 || wait > maxWait {
		q.reject("wait", value, "a time of at most 60s, such as 5s or 500ms")
	}
	return wait
}

func (q *query) filter() registry.Filter {
	// An empty value is likely an unset shell variable, and would select the whole fleet.
	for _, name := range [...]string{"address", "host", "boot_id", "engine_id", "pairs_with"} {
		if q.values.Has(name) && q.text(name) == "" {
			q.reject(name, "", "a value, or no "+name+" at all for every engine")
		}
	}
	f := registry.Filter{
		Model: q.text("model"), Revision: q.text("revision"),
		BootID: q.bootID(), EngineID: q.text("engine_id"), Host: q.text("host"), PairsWith: q.name("pairs_with", false),
	}
	if role := q.text("role"); role != "" {
		var err error
		f.Role, err = engine.ParseRole("role", role)
		q.keep(err)
	}
	for _, label := range q.values["label"] {
		if key, value, ok := strings.Cut(label, "="); ok && key != "" {
			f.Labels = append(f.Labels, [2]string{key, value})
		} else if label != "" {
			q.reject("label", label, "KEY=VALUE")
		}
	}
	for name := range strings.SplitSeq(strings.Join(q.values["state"], ","), ",") {
		switch state := engine.State(strings.ToLower(name)); {
		case state == "all":
			f.States = engine.States()
		case slices.Contains(engine.States(), state):
			f.States = append(f.States, state)
		case state != "":
			q.reject("state", name, "ready, unready, draining, incomplete, down or all")
		}
	}
	if address := q.text("address"); address != "" {
		host, port, _ := net.SplitHostPort(address)
		n, err := strconv.ParseUint(port, 10, 16)
		f.Address = engine.HostPort{Host: host, Port: int(n)}
		if err != nil || host == "" {
			q.reject("address", address, "HOST:PORT")
		}
	}
	return f
}
