package console

import (
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// Problem formats an error for a person, with the next step on a line of its own.
func Problem(err error) string {
	e, ok := errors.AsType[*engine.Error](err)
	if !ok { // Such errors are our own, and may span lines.
		lines := strings.Split(strings.TrimSpace(err.Error()), "\n")
		for i := range lines {
			lines[i] = Clean(strings.ReplaceAll(lines[i], "\t", "  "))
		}
		return strings.Join(lines, "\n")
	}
	if next := advice(e); next != "" {
		return Clean(err.Error()) + "\n" + next
	}
	return Clean(err.Error())
}

func advice(e *engine.Error) string {
	switch e.Code {
	case engine.CodeUnavailable:
		return unavailableAdvice(e.Cause)
	case engine.CodeUnauthenticated:
		return "Set KVREGISTRY_TOKEN, --token or --token-file. `kvregistry token --help` shows how to make one."
	case engine.CodeForbidden:
		return "Check -n, and use a token whose role and namespaces allow this."
	case engine.CodeNotFound:
		return "Run `kvregistry ls --state all` to see the engines, and check the namespace (-n)."
	case engine.CodeSuperseded, engine.CodeDown, engine.CodeIncomplete, engine.CodeRankConflict, engine.CodeSpecConflict:
		return "`kvregistry describe NAME` shows the engine's ranks, boots and hosts."
	case engine.CodeStoreFull:
		return "Run `kvregistry status` to see etcd's space and alarms."
	case engine.CodeRateLimited:
		return "Try again in a moment."
	default:
		return ""
	}
}

func unavailableAdvice(cause error) string {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](cause)
	op, _ := errors.AsType[*net.OpError](cause)
	switch {
	case cause == nil:
		return "Run `kvregistry status` to see what the registry knows of etcd, and its stored format."
	case untrusted, op != nil && op.Op == "remote error": // crypto/tls exports no type for the server's alert.
		return "Check --ca-cert, and --client-cert and --client-key if the server wants mutual TLS."
	case errors.Is(cause, http.ErrSchemeMismatch):
		return "Check whether --server should start with http:// or https://."
	default:
		return "Point --server or KVREGISTRY_SERVER at a running registry, or start one with `kvregistry serve`."
	}
}
