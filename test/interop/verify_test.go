//go:build interop

package interop

import "testing"

func TestAnEngineThatCannotTransferGetsNoRequestUntilItIsMended(t *testing.T) {
	eachRouter(t, allRouters(), func(t *testing.T, r *realRouter) {
		feed := r.feed()
		r.start("pA1 dA1")
		r.await("pA1 dA1")
		r.serves()
		if probe := r.fleet.Run("probe", "--router", r.url); probe.Wait() != 0 {
			t.Errorf("the router fails its probe: %s", probe.Output())
		}
		l := underLoad(r.url, func(l *load) {
			blocked := r.startUnregistered("pA2")
			blocked.CannotTransfer.Store(true)
			r.register("pA2", specOf(blocked.Options))
			feed.Await("pA2.*fails real requests|fails real requests.*pA2")
			l.more(40)
			blocked.CannotTransfer.Store(false)
			r.await("pA1 dA1 pA2")
			l.more(40)
		})
		if l.failed.Load() > 0 {
			t.Errorf("a request failed with %v", l.example.Load())
		}
		for _, e := range r.running {
			e.CannotTransfer.Store(true)
		}
		if probe := r.fleet.Run("probe", "--router", r.url); probe.Wait() != 1 {
			t.Errorf("a router that serves nothing passes its probe: %s", probe.Output())
		}
	})
}
