package token

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/kvregistry/kvregistry/api"
)

// account is one rule in the file of Kubernetes service accounts.
type account struct {
	// Name is NAMESPACE/NAME in Kubernetes. Either part may be "*".
	Name string   `yaml:"name"`
	Role api.Role `yaml:"role"`
	// Namespaces are the registry's. Left out, they are the account's Kubernetes namespace.
	Namespaces []string `yaml:"namespaces"`
}

var accountName = regexp.MustCompile(`^(\*|[a-z0-9][a-z0-9-]{0,62})/(\*|[a-z0-9][a-z0-9.-]{0,252})$`)

// Accounts is the rules of one file, by name.
type Accounts map[string]account

// ParseAccounts reads a file of service accounts, in YAML or JSON.
func ParseAccounts(data []byte) (Accounts, error) {
	list, err := decodeList[account](data, "service_accounts")
	if err != nil {
		return nil, err
	}
	accounts := Accounts{}
	for i, a := range list {
		_, repeated := accounts[a.Name]
		switch {
		case !accountName.MatchString(a.Name):
			err = fmt.Errorf("name is %.128q: want NAMESPACE/NAME as Kubernetes has them, either of which may be *", a.Name)
		case repeated:
			err = fmt.Errorf("%s is listed twice", a.Name)
		case a.Namespaces != nil && len(a.Namespaces) == 0:
			err = fmt.Errorf("namespaces is empty: name some, or leave it out for the Kubernetes namespace of %s", a.Name)
		default:
			err = checkRights(&a.Role, a.Namespaces)
		}
		if err != nil {
			return nil, fmt.Errorf("service_accounts[%d]: %w", i, err)
		}
		accounts[a.Name] = a
	}
	return accounts, nil
}

// Find returns the grant of the most specific rule for NAMESPACE/NAME, or nil. The grant has that
// name, which outlasts the account's tokens and pods, and which no token in a token file can have.
func (accounts Accounts) Find(name string) *api.Grant {
	namespace, own, _ := strings.Cut(name, "/")
	for _, rule := range []string{name, namespace + "/*", "*/" + own, "*/*"} {
		if a, ok := accounts[rule]; ok {
			if a.Namespaces == nil {
				a.Namespaces = []string{namespace}
			}
			return &api.Grant{Name: name, Role: a.Role, Namespaces: a.Namespaces}
		}
	}
	return nil
}
