package serviceaccount

import (
	"context"
	"encoding/base64"
	"errors"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/token"
	"github.com/kvregistry/kvregistry/internal/token/serviceaccount/issuertest"
)

// rig is a verifier on a fake clock, with a stand-in for the API server.
type rig struct {
	*issuertest.Issuer
	t        *testing.T
	file     string
	verifier *Verifier
	stop     func()

	mu      sync.Mutex
	keys    []jose.JSONWebKey
	err     error
	fetches int
}

func withRig(t *testing.T, test func(*rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{Issuer: issuertest.New(t), t: t, file: filepath.Join(t.TempDir(), "data", "keys.json"), stop: func() {}}
		r.answer(nil, r.Issuer)
		r.restart()
		defer func() { r.stop() }()
		test(r)
	})
}

func (r *rig) answer(err error, issuers ...*issuertest.Issuer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.keys, r.err = nil, err
	for _, i := range issuers {
		r.keys = append(r.keys, i.Key.Public())
	}
}

func (r *rig) fetch(context.Context) ([]jose.JSONWebKey, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fetches++
	return r.keys, r.err
}

func (r *rig) restart() {
	r.stop()
	accounts, err := token.ParseAccounts([]byte("service_accounts: [{name: team/engine, role: worker}, {name: team/ops, role: admin}]"))
	testkit.Check(r.t, err)
	var background sync.WaitGroup
	ctx, cancel := context.WithCancel(context.Background())
	r.verifier = Start(ctx, &background, Options{Keys: r.fetch, File: r.file, Accounts: func() token.Accounts { return accounts }})
	r.stop = func() {
		cancel()
		background.Wait()
	}
}

// expect wants "good", "expired", or a part of the refusal.
func (r *rig) expect(secret, want string) {
	r.t.Helper()
	got := "good"
	switch g := r.verifier.Find(secret); {
	case g == nil:
		got = "no JWT"
	case g.Refusal != nil:
		got = g.Refusal.Error()
	case !g.Expires.IsZero() && !time.Now().Before(g.Expires):
		got = "expired"
	}
	if !strings.Contains(got, want) || want == "good" && got != want {
		r.t.Errorf("got %q, want %q", got, want)
	}
}

func TestOnlyThisClustersTokensForThisAudienceCount(t *testing.T) {
	withRig(t, func(r *rig) {
		changed := func(change func(*jwt.Claims)) string { return r.Token("team/engine", time.Hour, change) }
		good, admin := strings.Split(r.Token("team/engine", time.Hour), "."), strings.Split(r.Token("team/ops", time.Hour), ".")
		other, sameID := issuertest.New(r.t), issuertest.New(r.t)
		sameID.Key.KeyID = r.Key.KeyID
		unsigned := base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"none","kid":"` + r.Key.KeyID + `"}`))
		for secret, want := range map[string]string{
			strings.Join(good, "."):                  "good",
			"kvr_abc":                                "no JWT",
			"a.b.c":                                  "not a JWT",
			unsigned + "." + good[1] + ".":           "not a JWT",
			good[0] + "." + admin[1] + "." + good[2]: "not signed by",
			other.Token("team/engine", time.Hour):    "not signed by",
			sameID.Token("team/engine", time.Hour):   "not signed by",
			r.Token("team/default", time.Hour):       "team/default is not in",
			r.Token("team/engine", -time.Second):     "expired",
			changed(func(c *jwt.Claims) { c.Audience = jwt.Audience{"api"} }): `audiences ["api"]`,
			changed(func(c *jwt.Claims) { c.Expiry = nil }):                   "never expires",
			changed(func(c *jwt.Claims) { c.Subject = "team:engine" }):        "not a service account's",
			changed(func(c *jwt.Claims) { *c.NotBefore += 30 }):               "good",
			changed(func(c *jwt.Claims) { *c.NotBefore += 300 }):              "check the clocks",
		} {
			r.expect(secret, want)
			r.expect(secret, want) // The signature may now be cached.
		}
		if r.fetches != 1 {
			r.t.Errorf("the API server was asked %d times", r.fetches)
		}
	})
}

func TestANewKeyCountsAtOnceAndAWithdrawnOneNoLonger(t *testing.T) {
	withRig(t, func(r *rig) {
		next := issuertest.New(r.t)
		old := r.Token("team/engine", time.Hour)
		time.Sleep(minInterval)
		r.answer(nil, r.Issuer, next)
		r.expect(next.Token("team/engine", time.Hour), "good")
		r.expect(old, "good")
		r.answer(nil, next)
		time.Sleep(pollInterval)
		r.expect(old, "not signed by")
	})
}

func TestAnOutageExcusesOnlyTheExpiriesThatItCaused(t *testing.T) {
	withRig(t, func(r *rig) {
		stale := r.Token("team/engine", time.Minute)
		worker, admin := r.Token("team/engine", 10*time.Minute), r.Token("team/ops", 10*time.Minute)
		time.Sleep(8 * time.Minute)
		r.answer(errOutage)
		for range 3 {
			time.Sleep(time.Hour)
			r.expect(worker, "good")
			r.expect(admin, "expired")
			r.expect(stale, "expired")
			r.restart()
			r.expect(worker, "good")
		}
		r.answer(nil, r.Issuer)
		time.Sleep(recovery - time.Minute)
		r.expect(worker, "good")
		time.Sleep(2 * time.Minute)
		r.expect(worker, "expired")

		r.answer(errOutage)
		time.Sleep(time.Minute)
		r.expect(worker, "expired")
	})
}

func TestAnOutageExcusesADayAtMost(t *testing.T) {
	withRig(t, func(r *rig) {
		r.verifier.keys.file = filepath.Join(r.file, "unwritable") // This spares a day of writes, and must change nothing else.
		worker := r.Token("team/engine", time.Hour)
		r.answer(errOutage)
		time.Sleep(maxGrace)
		r.expect(worker, "good")
		time.Sleep(time.Hour)
		r.expect(worker, "expired")
	})
}

func TestARefusalOfTheRegistryIsNoOutage(t *testing.T) {
	withRig(t, func(r *rig) {
		worker := r.Token("team/engine", 10*time.Minute)
		r.answer(errors.New("403 Forbidden"))
		time.Sleep(9 * time.Minute)
		r.expect(worker, "good")
		time.Sleep(time.Minute)
		r.expect(worker, "expired")
	})
}

func TestAReplicaWithoutKeysSendsClientsOnUntilItHasSome(t *testing.T) {
	withRig(t, func(r *rig) {
		r.answer(errOutage)
		r.file = testkit.WriteFile(r.t, r.t.TempDir(), "keys.json", "{")
		r.restart()
		worker := r.Token("team/engine", time.Hour)
		r.expect(worker, "unavailable")
		r.answer(nil, r.Issuer)
		time.Sleep(minInterval)
		r.expect(worker, "good")
	})
}
