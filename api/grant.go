package api

import (
	"slices"
	"time"
)

// Role says what a token may do. Each includes those before it.
type Role string

// The roles.
const (
	Router Role = "router"
	Worker Role = "worker"
	Admin  Role = "admin"
)

// Includes reports whether r may do all that other may. An unknown role includes none.
func (r Role) Includes(other Role) bool {
	order := []Role{Router, Worker, Admin}
	return slices.Contains(order[:slices.Index(order, r)+1], other)
}

// AllNamespaces in a grant stands for every namespace.
const AllNamespaces = "*"

// Grant is what the bearer of one token may do.
type Grant struct {
	// Name identifies the token in logs and drains.
	Name       string
	Role       Role
	Namespaces []string
	// Expires, unless it is zero, is when the token stops working. Its open watches then end.
	Expires time.Time
	// Refusal, if set, refuses every request. It is an *engine.Error that tells the bearer why.
	Refusal error
}

func (g *Grant) covers(namespace string) bool {
	return slices.Contains(g.Namespaces, namespace) || slices.Contains(g.Namespaces, AllNamespaces)
}
