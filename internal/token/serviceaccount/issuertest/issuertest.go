// Package issuertest is a stand-in for the part of Kubernetes that signs service accounts' tokens.
package issuertest

import (
	"crypto/rand"
	"crypto/rsa"
	"strings"
	"testing"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// Issuer has one signing key.
type Issuer struct {
	Key jose.JSONWebKey
	t   testing.TB
}

// New makes a key.
func New(t testing.TB) *Issuer {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	testkit.Check(t, err)
	return &Issuer{jose.JSONWebKey{Key: key, KeyID: rand.Text(), Algorithm: string(jose.RS256), Use: "sig"}, t}
}

// Token is one that a kubelet would project for the account NAMESPACE/NAME, after the changes.
func (i *Issuer) Token(account string, life time.Duration, changes ...func(*jwt.Claims)) string {
	claims := jwt.Claims{
		Issuer: "https://kubernetes.default.svc", Subject: "system:serviceaccount:" + strings.Replace(account, "/", ":", 1),
		Audience: jwt.Audience{"kvregistry"}, NotBefore: jwt.NewNumericDate(time.Now()), Expiry: jwt.NewNumericDate(time.Now().Add(life)),
	}
	for _, change := range changes {
		change(&claims)
	}
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.RS256, Key: i.Key}, nil)
	testkit.Check(i.t, err)
	token, err := jwt.Signed(signer).Claims(claims).Serialize()
	testkit.Check(i.t, err)
	return token
}
