package server

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"

	"github.com/kvregistry/kvregistry/api"
	"github.com/kvregistry/kvregistry/internal/reload"
	"github.com/kvregistry/kvregistry/internal/token"
	"github.com/kvregistry/kvregistry/internal/token/serviceaccount"
)

// keysFile, in the data directory, keeps the public keys of Kubernetes.
const keysFile = "kubernetes-keys.json"

type authenticator = func(secret string) *api.Grant

func (c *Config) hasTokens() bool { return c.TokenFile != "" || c.ServiceAccounts != "" }

// authenticator returns nil for a server without tokens.
func (c *Config) authenticator(ctx context.Context, background *sync.WaitGroup) (authenticator, error) {
	if !c.hasTokens() {
		return nil, nil
	}
	var sources []authenticator
	if c.TokenFile != "" {
		tokens, err := keepReloaded(ctx, background, c.Log, oneFile("tokens", c.TokenFile, token.Parse))
		if err != nil {
			return nil, err
		}
		sources = append(sources, func(secret string) *api.Grant { return tokens.Get().Find(secret) })
	}
	if c.ServiceAccounts != "" {
		accounts, err := keepReloaded(ctx, background, c.Log, oneFile("service accounts", c.ServiceAccounts, token.ParseAccounts))
		if err != nil {
			return nil, err
		}
		kubernetes, err := serviceaccount.InCluster(c.KubernetesCredentials)
		if err != nil {
			return nil, fmt.Errorf("--service-accounts needs the pod's own service account, or --kubernetes-credentials: %w", err)
		}
		sources = append(sources, serviceaccount.Start(ctx, background, serviceaccount.Options{
			Keys: kubernetes.Keys, File: filepath.Join(c.Registry.DataDir, keysFile), Accounts: accounts.Get, Log: c.Log,
		}).Find)
	}
	return func(secret string) *api.Grant {
		for _, find := range sources {
			if grant := find(secret); grant != nil {
				return grant
			}
		}
		return nil
	}, nil
}

func oneFile[T any](what, path string, parse func([]byte) (T, error)) reload.Source[T] {
	return reload.Source[T]{What: what, Paths: []string{path}, Parse: func(files [][]byte) (T, error) { return parse(files[0]) }}
}
