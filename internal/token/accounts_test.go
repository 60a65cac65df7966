package token_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/token"
)

func TestAnAccountGetsItsMostSpecificRule(t *testing.T) {
	accounts, err := token.ParseAccounts([]byte(`service_accounts:
  - {name: "*/engine", role: Worker}
  - {name: ops/*, role: router, namespaces: ['*']}
  - {name: ops/on-call, role: admin, namespaces: [007, no]}
`))
	testkit.Check(t, err)
	for account, want := range map[string]string{
		"team-a/engine": "worker [team-a]", "team-b/engine": "worker [team-b]", "team-a/default": "",
		"ops/engine": "router [*]", "ops/on-call": "admin [007 no]",
	} {
		got := ""
		if g := accounts.Find(account); g != nil {
			got = fmt.Sprint(g.Role, " ", g.Namespaces)
		}
		if got != want {
			t.Errorf("%s: got %q, want %q", account, got, want)
		}
	}
}

func TestBadRulesNameTheCause(t *testing.T) {
	for rules, want := range map[string]string{
		"":                               "lists no service_accounts",
		"[{name: engine, role: worker}]": "want NAMESPACE/NAME",
		"[{name: 'system:serviceaccount:a:b', role: worker}]":    "want NAMESPACE/NAME",
		"[{name: team-*/b, role: worker}]":                       "want NAMESPACE/NAME",
		"[{name: */engine, role: worker}]":                       "needs quotes",
		"[{name: a/b}]":                                          `role is ""`,
		"[{name: a/b, role: worker, namespace: c}]":              "field namespace not found",
		"[{name: a/b, role: worker, namespaces: []}]":            "namespaces is empty",
		"[{name: a/b, role: worker}, {name: a/b, role: router}]": "[1]: a/b is listed twice",
	} {
		if _, err := token.ParseAccounts([]byte("service_accounts: " + rules)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", rules, err, want)
		}
	}
}
