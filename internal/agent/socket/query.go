package socket

import (
	"net/url"
	"strconv"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
)

// query reads parameters, and keeps the last that was wrong in err.
type query struct {
	url.Values
	err error
}

// number is 0 for an absent parameter.
func (q *query) number(name string) int {
	n, err := strconv.Atoi(q.Get(name))
	if err != nil && q.Has(name) {
		q.err = engine.Errorf(engine.CodeInvalid, "%s is %.40q: want a whole number", name, q.Get(name))
	}
	return n
}

func (q *query) axis(name string) client.Axis {
	if !q.Has(name) {
		return client.Axis{}
	}
	return client.At(q.number(name))
}

func (q *query) pins() client.Conditions {
	return client.Conditions{BootID: q.Get("boot_id"), Version: q.Get("version")}
}
