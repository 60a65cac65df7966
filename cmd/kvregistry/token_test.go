package main

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/internal/cli/console"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestTokensAreMadeListedAndRevoked(t *testing.T) {
	t.Parallel()
	file := filepath.Join(t.TempDir(), "tokens.yaml")
	operator := &shell{T: t, env: []string{"KVREGISTRY_TOKENS=" + file}}
	operator.run(1, "token", "list").remarks(file)
	operator.run(0, "token", "--name", "ops", "--role", "admin", "-n", "*")
	secret := operator.run(0, "token", "--name", "guest", "--role", "router", "--expires", "90d").remarks("expires at").stdout
	operator.run(0, "token", "list").prints(`^\w{8} +ops +admin +\* +never$`, `^\w{8} +guest +router +default +\S+Z \(in 89d`)
	var listed struct{ Tokens []console.Token }
	operator.run(0, "token", "list", "-o", "json").decode(&listed)
	if left := time.Until(listed.Tokens[1].Expires).Round(time.Hour); left != 90*24*time.Hour || !listed.Tokens[0].Expires.IsZero() {
		t.Errorf("listed %+v", listed)
	}

	guest := shellOn(t, registrytest.Start(t, registrytest.Options{TokenFile: file})).with("KVREGISTRY_TOKEN=" + secret)
	guest.run(0, "ls")
	operator.run(0, "token", "revoke", "guest").prints("^revoked guest .*" + listed.Tokens[1].ID)
	testkit.Eventually(t, "the token is refused", func() bool { return strings.Contains(guest.start("", "ls").wait().stderr, "unauthenticated") })
	operator.run(0, "token", "revoke", "ops")
	operator.run(0, "token", "list", "-o", "json").prints(`"tokens": ?\[\]`)
}

func TestAnExpiryIsInTheFuture(t *testing.T) {
	t.Parallel()
	sh, add := &shell{T: t, env: []string{"TZ=UTC"}}, []string{"token", "--name", "n", "--role", "router", "--expires"}
	for _, when := range []string{"2999-01-31", "2999-01-31 00:00", "2999-01-31T02:00:00+02:00"} {
		sh.run(0, append(add, when)...).remarks("2999-01-31T0")
	}
	for _, when := range []string{"", "90", "0s", "-1h", "1h ago", "2001-01-31", "31/01/2999", "yesterday"} {
		sh.run(2, append(add, when)...).remarks("no time in the future")
	}
}

func TestAClientsTokenFileIsNotTakenForTheServers(t *testing.T) {
	t.Parallel()
	const secret = "kvr_aaaaaaaaaaaaaaaaaaaaaaaaaa\n"
	own := testkit.WriteFile(t, t.TempDir(), "token", secret)
	sh, add := &shell{T: t, env: []string{"KVREGISTRY_TOKEN_FILE=" + own}}, []string{"token", "--name", "n", "--role", "router"}
	job := sh.start("", add...)
	job.wait().exited(0)
	sh.run(0, "token", "list", "-f", filepath.Join(job.dir, "tokens.yaml")).prints(" n +router")

	refusal := sh.run(1, append(add, "--file", own)...).remarks("a client's --token-file")
	if strings.Contains(refusal.stderr, "kvr_") || testkit.ReadFile(t, own) != secret {
		t.Errorf("the secret was shown or changed: %v", refusal)
	}
}
