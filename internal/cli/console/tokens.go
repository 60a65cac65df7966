package console

import (
	"strings"
	"time"
)

// Token is what `token list` shows of an entry in the token file.
type Token struct {
	ID         string    `json:"id"`
	Name       string    `json:"name"`
	Role       string    `json:"role"`
	Namespaces []string  `json:"namespaces"`
	Expires    time.Time `json:"expires,omitzero"`
}

// Tokens writes a table of tokens.
func (p *Printer) Tokens(tokens []Token) {
	if len(tokens) == 0 {
		p.Remark("no tokens")
		return
	}
	var rows [][]string
	for _, t := range tokens {
		expires := "never"
		if !t.Expires.IsZero() {
			left := time.Until(t.Expires)
			expires = t.Expires.UTC().Format(time.RFC3339) + either(left > 0, " (in "+shortDuration(left)+")", " (expired)")
		}
		rows = append(rows, []string{t.ID, t.Name, t.Role, strings.Join(t.Namespaces, ","), expires})
	}
	p.table("", []column{{"ID", whole}, {"NAME", whole}, {"ROLE", whole}, {"NAMESPACES", cut}, {"EXPIRES", whole}}, rows)
}
