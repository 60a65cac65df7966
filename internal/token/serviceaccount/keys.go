package serviceaccount

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-json-experiment/json"
	"github.com/rs/zerolog"

	"github.com/kvregistry/kvregistry/internal/atomicfile"
	"github.com/kvregistry/kvregistry/internal/retry"
)

const (
	// pollInterval finds an outage before any token expires: a kubelet replaces one with two minutes or more to spare.
	pollInterval = 30 * time.Second
	// minInterval bounds the fetches that tokens with unknown key ids cause.
	minInterval  = 5 * time.Second
	fetchTimeout = 3 * time.Second
	// recovery is how long kubelets get to replace their tokens after an outage. Their backoff reaches two minutes.
	recovery = 10 * time.Minute
	// maxGrace bounds how long after its expiry an outage keeps a token good.
	maxGrace = 24 * time.Hour
)

// cluster is what the registry knows of the API server. It is saved, for a restart during an outage.
type cluster struct {
	Keys []jose.JSONWebKey `json:"keys"`
	// Healthy is the last time at which every kubelet could have had fresh tokens.
	Healthy time.Time `json:"healthy,omitzero"`
	// Away is the last time at which the API server was found away.
	Away time.Time `json:"away,omitzero"`
}

func (c *cluster) inOutage(now time.Time) bool { return now.Sub(c.Away) < recovery }

// excuses reports whether a token has expired only since no kubelet could replace it.
func (c *cluster) excuses(expiry, now time.Time) bool {
	return c.inOutage(now) && !c.Healthy.IsZero() && expiry.After(c.Healthy) && now.Sub(expiry) < maxGrace
}

// key returns nil for an unknown id.
func (c *cluster) key(id string) *jose.JSONWebKey {
	for i := range c.Keys {
		if c.Keys[i].KeyID == id {
			return &c.Keys[i]
		}
	}
	return nil
}

// keyring follows the API server.
type keyring struct {
	fetch func(context.Context) ([]jose.JSONWebKey, error)
	file  string
	log   zerolog.Logger
	known atomic.Pointer[cluster]

	// mu is held during a fetch, so that callers who want one share it.
	mu                      sync.Mutex
	fetched                 time.Time
	fetchFailed, saveFailed bool
}

func (k *keyring) load() {
	saved := new(cluster)
	data, err := os.ReadFile(k.file)
	if err == nil {
		err = json.Unmarshal(data, saved)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		k.log.Warn().Err(err).Str("file", k.file).Msg("ignoring the saved keys of Kubernetes")
		saved = new(cluster)
	}
	k.known.Store(saved)
}

func (k *keyring) poll(ctx context.Context) {
	for retry.Sleep(ctx, pollInterval) {
		k.refresh(ctx)
	}
}

// refresh asks the API server, unless that has just been done.
func (k *keyring) refresh(life context.Context) *cluster {
	k.mu.Lock()
	defer k.mu.Unlock()
	if time.Since(k.fetched) < minInterval {
		return k.known.Load()
	}
	ctx, cancel := context.WithTimeout(life, fetchTimeout)
	defer cancel()
	keys, err := k.fetch(ctx)
	if life.Err() != nil { // A shutdown is no outage.
		return k.known.Load()
	}
	k.fetched = time.Now()
	next := *k.known.Load()
	if keys != nil {
		next.Keys = keys
	}
	if errors.Is(err, errOutage) {
		next.Away = k.fetched
	} else if !next.inOutage(k.fetched) || next.Healthy.IsZero() {
		next.Healthy = k.fetched
	}
	k.known.Store(&next)

	if err != nil && !k.fetchFailed {
		k.log.Warn().Err(err).Int("keys", len(next.Keys)).Msg("verifying service accounts with the keys that Kubernetes last gave")
	} else if err == nil && k.fetchFailed {
		k.log.Info().Msg("the Kubernetes API server answers again")
	}
	k.fetchFailed = err != nil
	err = k.save(&next)
	if err != nil && !k.saveFailed {
		k.log.Warn().Err(err).Msg("the keys of Kubernetes are not saved, so a restart will need its API server")
	}
	k.saveFailed = err != nil
	return &next
}

func (k *keyring) save(c *cluster) error {
	data, err := json.Marshal(c)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(k.file), 0o700); err != nil {
		return err
	}
	return atomicfile.Write(k.file, data, 0o600)
}
