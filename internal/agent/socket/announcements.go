package socket

import (
	"net/http"
	"slices"
	"sync"
)

// Boot is the registration that the agent has made of an Engine. Its plug-ins leave their
// peers alone until the registry shows this boot with all its ranks, and judge them by its spec.
type Boot struct {
	Key
	Name   string `json:"name"`
	BootID string `json:"boot_id"`
}

type announcements struct {
	mu    sync.Mutex
	boots []Boot
	// news is closed and replaced when the boots change.
	news chan struct{}
}

func newAnnouncements() *announcements { return &announcements{news: make(chan struct{})} }

// Announce replaces the boots that the plug-ins are told of. An engine that runs as stock has none.
func (a *announcements) Announce(boots ...Boot) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !slices.Equal(a.boots, boots) {
		close(a.news)
		a.boots, a.news = slices.Clone(boots), make(chan struct{})
	}
}

// tell answers once the caller's boot is announced.
func (a *announcements) tell(w http.ResponseWriter, r *http.Request) error {
	q := query{Values: r.URL.Query()}
	key := Key{PortOffset: q.number("port_offset"), Switches: q.number("switches")}
	for q.err == nil {
		a.mu.Lock()
		boots, news := a.boots, a.news
		a.mu.Unlock()
		if i := slices.IndexFunc(boots, func(b Boot) bool { return b.Key == key }); i >= 0 {
			return reply(w, boots[i])
		}
		select {
		case <-news:
		case <-r.Context().Done():
			return r.Context().Err()
		}
	}
	return q.err
}
