package engine

import (
	"cmp"
	"regexp"
)

var signalName = regexp.MustCompile(`^SIG[A-Z0-9+-]{1,16}$`)

// Exit says how an engine's process ended. Whoever reports one knows that the
// whole boot is over, whatever leases its other processes have left.
type Exit struct {
	// Reason is ReasonStopped or ReasonCrashed.
	Reason string
	// Code is the exit code as a shell gives it, which is 128 + n after signal n. It is nil if unknown.
	Code *int
	// Signal is the name of the signal that ended the process, such as SIGKILL.
	Signal string
}

// Check returns CodeInvalid for the first field that is wrong.
func (e Exit) Check() error {
	if e.Reason != ReasonStopped && e.Reason != ReasonCrashed {
		return invalid("reason", e.Reason, "want %s or %s", ReasonStopped, ReasonCrashed)
	}
	if e.Signal != "" && !signalName.MatchString(e.Signal) {
		return invalid("signal", e.Signal, "want a name such as SIGKILL")
	}
	return checkRange("exit_code", *cmp.Or(e.Code, new(int)), 0, 255)
}
