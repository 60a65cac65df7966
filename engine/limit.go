package engine

// Limit identifies one of a server's limits.
type Limit string

// The limits. Each value is also the name of the flag of `kvregistry serve` that sets the limit.
const (
	LimitRequestBytes  Limit = "max-request-bytes"
	LimitPayloadBytes  Limit = "max-payload-bytes"
	LimitWorkers       Limit = "max-workers"
	LimitAddresses     Limit = "max-addresses"
	LimitJSONDepth     Limit = "max-json-depth"
	LimitNamespaces    Limit = "max-namespaces"
	LimitEngines       Limit = "max-engines"
	LimitWorkerBytes   Limit = "max-bytes"
	LimitWatches       Limit = "max-watches"
	LimitWaits         Limit = "max-waits"
	LimitWriteRate     Limit = "max-write-rate"
	LimitWrites        Limit = "max-writes"
	LimitConnections   Limit = "max-connections"
	LimitViewBytes     Limit = "max-view-bytes"
	LimitInFlightBytes Limit = "max-in-flight-bytes"
	LimitQuota         Limit = "quota-bytes"
	LimitFreeDisk      Limit = "min-free-bytes"
)

// OverLimit is Errorf for a refusal by a limit. The API appends the limit's flag
// in parentheses, so the message should end on the limit.
func OverLimit(code Code, limit Limit, format string, args ...any) *Error {
	e := Errorf(code, format, args...)
	e.Limit = limit
	return e
}
