package engine

import (
	"errors"
	"fmt"
)

// Code is the stable, machine-readable kind of an Error.
type Code string

// The error codes.
const (
	CodeInvalid         Code = "invalid"
	CodeUnauthenticated Code = "unauthenticated"
	CodeForbidden       Code = "forbidden"
	CodeNotFound        Code = "not_found"
	CodeLeaseNotFound   Code = "lease_not_found"
	CodeSuperseded      Code = "superseded"
	CodeVersionChanged  Code = "version_changed"
	CodeIncomplete      Code = "incomplete"
	CodeRankConflict    Code = "rank_conflict"
	CodeSpecConflict    Code = "spec_conflict"
	CodeNotRoutable     Code = "not_routable"
	CodeDown            Code = "down"
	CodeTooLarge        Code = "too_large"
	CodeIncompatible    Code = "incompatible"
	CodeRateLimited     Code = "rate_limited"
	CodeUnavailable     Code = "unavailable"
	CodeStoreFull       Code = "store_full"
)

// Error is a refusal by the registry: the members that it adds to an RFC 9457
// problem document.
type Error struct {
	// Code is the stable, machine-readable kind of the error.
	Code Code `json:"code"`
	// Detail names the field, the values and the way out.
	Detail string `json:"detail"`
	// CurrentBootID comes with CodeSuperseded.
	CurrentBootID string `json:"current_boot_id,omitzero" schema:"UUID"`
	// Missing comes with CodeIncomplete.
	Missing []Rank `json:"missing,omitempty"`
	// Reason comes with CodeDown.
	Reason string `json:"reason,omitzero" schema:"EndReason"`
	// Reasons come with CodeIncompatible.
	Reasons []Mismatch `json:"reasons,omitempty"`
	// Limit is the server's flag, without its dashes, whose limit caused the refusal.
	Limit Limit `json:"limit,omitzero"`
	// Cause is the local failure behind the error, such as a client's failed dial. It is nil in a server's refusal.
	Cause error `json:"-"`
}

// Mismatch is one reason why two engines cannot pair.
type Mismatch struct {
	Code string `json:"code" schema:"MismatchCode"`
	// Detail names the fields and their values.
	Detail string `json:"detail"`
}

func (e *Error) Error() string { return string(e.Code) + ": " + e.Detail }

// Unwrap returns the Cause.
func (e *Error) Unwrap() error { return e.Cause }

// Errorf returns an Error with a formatted detail.
func Errorf(code Code, format string, args ...any) *Error {
	return &Error{Code: code, Detail: fmt.Sprintf(format, args...)}
}

// CodeOf returns the code of the Error in err's chain, or "" if there is none.
func CodeOf(err error) Code {
	if e, ok := errors.AsType[*Error](err); ok {
		return e.Code
	}
	return ""
}

// invalid names a field, its value and how to correct it. Long values are cut, so
// that an error never echoes a whole request.
func invalid(field string, value any, format string, args ...any) *Error {
	shown := fmt.Sprint(value)
	if s, ok := value.(string); ok {
		shown = fmt.Sprintf("%q", clip(s))
	}
	return Errorf(CodeInvalid, "%s is %s: %s", field, shown, fmt.Sprintf(format, args...))
}

func clip(s string) string {
	const most = 140
	if len(s) <= most {
		return s
	}
	return fmt.Sprintf("%.*s…", most, s)
}
