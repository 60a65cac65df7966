package learn

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"

	"github.com/kvregistry/kvregistry/internal/agent/fetch"
)

var (
	// ErrNeedsKey means that asking again will not help.
	ErrNeedsKey = errors.New("the engine's API key is missing or wrong: set KVREGISTRY_ENGINE_API_KEY")

	errOtherKind = errors.New("the server has no such route")
)

// Server is an engine's API server.
type Server struct {
	Client   *http.Client
	Endpoint string
	APIKey   string
}

// get never quotes a reply, which may repeat the engine's key.
func (s Server) get(ctx context.Context, path string) ([]byte, error) {
	status, body, err := fetch.Get(ctx, s.Client, strings.TrimRight(s.Endpoint, "/")+path, s.APIKey)
	switch {
	case err != nil, status == http.StatusOK:
		return body, err
	case status == http.StatusUnauthorized, status == http.StatusForbidden:
		return nil, fmt.Errorf("%s answered %d: %w", path, status, ErrNeedsKey)
	case status < http.StatusInternalServerError && status != http.StatusTooManyRequests, status == http.StatusNotImplemented:
		return nil, errOtherKind
	default:
		return nil, fmt.Errorf("%s answered %d", path, status)
	}
}

func (s Server) getJSON(ctx context.Context, path string, into any) error {
	body, err := s.get(ctx, path)
	if err == nil && json.Unmarshal(body, into) != nil {
		return errOtherKind
	}
	return err
}

const modelsRoute = "/v1/models"

// servedModel is an entry of /v1/models.
type servedModel struct {
	ID, Root, Parent string
	Owner            string `json:"owned_by"`
	ContextLength    int    `json:"max_model_len"`
}

// models returns at least one model, and notes the context length that the engine has resolved.
func (s Server) models(ctx context.Context, into settings) ([]servedModel, error) {
	var reply struct{ Data []servedModel }
	if err := s.getJSON(ctx, modelsRoute, &reply); err != nil || len(reply.Data) == 0 {
		return nil, cmp.Or(err, errOtherKind)
	}
	if n := reply.Data[0].ContextLength; n > 0 {
		into.set(contextKey, modelsRoute, strconv.Itoa(n))
	}
	return reply.Data, nil
}

// optional is for a route that some releases or settings lack.
func optional(err error) error {
	if errors.Is(err, errOtherKind) {
		return nil
	}
	return err
}
