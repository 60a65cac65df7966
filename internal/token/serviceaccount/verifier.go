// Package serviceaccount verifies the projected tokens of Kubernetes' service accounts, with no call to the API server for each.
package serviceaccount

import (
	"context"
	"crypto/sha256"
	"strings"
	"sync"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"
	lru "github.com/hashicorp/golang-lru/v2"
	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/token"
)

const (
	audience = "kvregistry"
	// leeway allows for the API server's clock.
	leeway = time.Minute
	// cachedTokens spares each renewal the check of a signature.
	cachedTokens = 1 << 16
)

// algorithms are those with which Kubernetes signs.
var algorithms = []jose.SignatureAlgorithm{jose.RS256, jose.ES256, jose.ES384, jose.ES512}

// Options configure a Verifier.
type Options struct {
	// Keys is APIServer.Keys.
	Keys func(context.Context) ([]jose.JSONWebKey, error)
	// File keeps the keys across restarts.
	File string
	// Accounts returns the current rules.
	Accounts func() token.Accounts
	Log      zerolog.Logger
}

// Verifier is safe for concurrent use.
type Verifier struct {
	life     context.Context
	keys     keyring
	accounts func() token.Accounts
	verified *lru.Cache[[sha256.Size]byte, identity]
}

// identity is what a token with a good signature says.
type identity struct {
	// account is NAMESPACE/NAME.
	account, keyID    string
	notBefore, expiry time.Time
}

// Start fetches the keys, and then follows them until ctx ends. It works from the saved keys if the API server is away.
func Start(ctx context.Context, background *sync.WaitGroup, o Options) *Verifier {
	v := &Verifier{life: ctx, keys: keyring{fetch: o.Keys, file: o.File, log: o.Log}, accounts: o.Accounts}
	v.verified, _ = lru.New[[sha256.Size]byte, identity](cachedTokens) // The size is positive.
	v.keys.load()
	v.keys.refresh(ctx)
	background.Go(func() { v.keys.poll(ctx) })
	return v
}

// Find returns a token's grant or refusal, and nil for anything but a JWT.
func (v *Verifier) Find(secret string) *api.Grant {
	if strings.Count(secret, ".") != 2 {
		return nil
	}
	id, err := v.identify(secret)
	if err != nil {
		return &api.Grant{Name: id.account, Refusal: err}
	}
	grant, now := v.accounts().Find(id.account), time.Now()
	switch {
	case grant == nil:
		err = engine.Errorf(engine.CodeForbidden, "the service account %s is not in this registry's --service-accounts", id.account)
	case now.Add(leeway).Before(id.notBefore):
		err = refusal("the token of %s is good only from %s: check the clocks", id.account, id.notBefore.UTC().Format(time.RFC3339))
	case grant.Role == api.Admin || !v.keys.known.Load().excuses(id.expiry, now): // No engine's lease needs an admin.
		grant.Expires = id.expiry
	}
	if err != nil {
		return &api.Grant{Name: id.account, Refusal: err}
	}
	return grant
}

func (v *Verifier) identify(secret string) (identity, error) {
	sum := sha256.Sum256([]byte(secret))
	if id, ok := v.verified.Get(sum); ok && v.keys.known.Load().key(id.keyID) != nil {
		return id, nil
	}
	id, err := v.verify(secret)
	if err == nil {
		v.verified.Add(sum, id)
	}
	return id, err
}

// verify does not compare the issuer: the keys are this cluster's alone, and a cluster may have several issuers.
func (v *Verifier) verify(secret string) (id identity, err error) {
	signed, err := jwt.ParseSigned(secret, algorithms)
	if err != nil {
		return id, refusal("the token is not a JWT as Kubernetes signs them")
	}
	id.keyID = signed.Headers[0].KeyID
	known := v.keys.known.Load()
	if known.key(id.keyID) == nil {
		known = v.keys.refresh(v.life)
	}
	key := known.key(id.keyID)
	var claims jwt.Claims
	switch {
	case len(known.Keys) == 0:
		return id, engine.Errorf(engine.CodeUnavailable, "this replica has no keys from the Kubernetes API server yet: its log says why")
	case key == nil || signed.Claims(key, &claims) != nil:
		return id, refusal("the token is not signed by this registry's Kubernetes cluster")
	}
	subject, ok := strings.CutPrefix(claims.Subject, "system:serviceaccount:")
	if !ok || strings.Count(subject, ":") != 1 {
		return id, refusal("the token is not a service account's")
	}
	id.account = strings.Replace(subject, ":", "/", 1)
	if claims.Expiry == nil {
		return id, refusal("the token of %s never expires, as one from a Secret: project one with the audience %s", id.account, audience)
	}
	if !claims.Audience.Contains(audience) {
		return id, refusal("the token of %s is for the audiences %q: project one with the audience %s", id.account, claims.Audience, audience)
	}
	id.notBefore, id.expiry = claims.NotBefore.Time(), claims.Expiry.Time()
	return id, nil
}

func refusal(format string, args ...any) error {
	return engine.Errorf(engine.CodeUnauthenticated, format, args...)
}
