package probe

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/engine"
)

const (
	dialTimeout, greetTimeout = 2 * time.Second, 5 * time.Second
	maxReplyBytes             = 1 << 20
	// maxQuote is how many characters of an engine's error a Failure repeats.
	maxQuote = 200
)

// UserAgent tells probes from users' requests.
const UserAgent = "kvregistry-probe"

type object = map[string]any

// NewClient returns a client for engines, whose calls end after timeout unless that is 0. It follows no
// redirect, and has no proxy. It makes a new connection each time, so that a closed port is seen as one.
func NewClient(timeout time.Duration) *http.Client {
	return &http.Client{
		Timeout:       timeout,
		Transport:     &http.Transport{DialContext: (&net.Dialer{Timeout: dialTimeout}).DialContext, DisableKeepAlives: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

var client = NewClient(0)

// target is who gets one leg.
type target struct {
	leg       engine.Role
	name, url string
}

func routerAt(url string) target { return target{engine.Both, "the router", url} }

func (t target) failure(format string, args ...any) *Failure {
	return &Failure{Leg: t.leg, At: t.name, How: fmt.Sprintf(format, args...)}
}

func (t target) unsure(format string, args ...any) *Failure {
	f := t.failure(format, args...)
	f.Inconclusive = true
	return f
}

// greet shows that the engine can be asked, and returns the name under which it serves the registered model.
func (r *Request) greet(ctx context.Context, to target, registered string) (string, *Failure) {
	models, failure := r.models(ctx, to)
	if len(models) == 0 || slices.Contains(models, registered) {
		return registered, failure
	}
	return models[0], nil
}

// models returns none for a server that does not list them. Its failures are inconclusive, as no request has been tried.
func (r *Request) models(ctx context.Context, to target) (models []string, failure *Failure) {
	ctx, cancel := context.WithTimeout(ctx, greetTimeout)
	defer cancel()
	status, body, err := r.call(ctx, http.MethodGet, to, "/v1/models", nil, nil)
	switch {
	case err != nil:
		return nil, to.unsure("could not be sent: %v", err)
	case status == http.StatusUnauthorized || status == http.StatusForbidden:
		return nil, refusal(to, status, body)
	}
	var list struct {
		Data []struct{ ID string }
		// Models is vllm-router's form.
		Models []string
	}
	_ = json.Unmarshal(body, &list) // The request itself will show what is wrong.
	for _, model := range list.Data {
		models = append(models, model.ID)
	}
	return append(models, list.Models...), nil
}

// complete sends one leg, and returns its reply.
func (r *Request) complete(ctx context.Context, to target, request object, headers map[string]string) (object, *Failure) {
	text, _ := json.Marshal(request) // It has only what JSON has.
	answered := r.expect(to.failure("got no answer"))
	status, body, err := r.call(ctx, http.MethodPost, to, "/v1/completions", text, headers)
	if err != nil && ctx.Err() != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		return nil, r.silence()
	}
	answered()
	if dial, ok := errors.AsType[*net.OpError](err); ok && dial.Op == "dial" {
		return nil, to.unsure("could not be sent: %v", err)
	} else if err != nil {
		return nil, to.failure("was cut off: %v", err)
	}
	if status != http.StatusOK {
		return nil, refusal(to, status, body)
	}
	var reply object
	var completion struct {
		Choices []struct {
			FinishReason string `json:"finish_reason"`
		}
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.UseNumber() // The reply's ids are passed on, and may not fit a float.
	if cmp.Or(decoder.Decode(&reply), json.Unmarshal(body, &completion)) != nil || len(completion.Choices) == 0 {
		return nil, to.failure("was answered with no completion: %s", quote(body))
	}
	if reason := completion.Choices[0].FinishReason; reason == "abort" || reason == "error" {
		return nil, to.failure("ended with the finish_reason %s", reason)
	}
	return reply, nil
}

// expect notes the failure that holds until its result is called.
func (r *Request) expect(silence *Failure) (answered func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if silence.Leg == engine.Prefill {
		r.silent = slices.Insert(r.silent, 0, silence)
	} else {
		r.silent = append(r.silent, silence)
	}
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.silent = slices.DeleteFunc(r.silent, func(f *Failure) bool { return f == silence })
	}
}

func (r *Request) call(
	ctx context.Context, method string, to target, path string, body []byte, headers map[string]string,
) (int, []byte, error) {
	req, err := http.NewRequestWithContext(ctx, method, strings.TrimRight(to.url, "/")+path, bytes.NewReader(body))
	if err != nil {
		return 0, nil, withoutURL(err)
	}
	req.Header.Set("Content-Type", "application/json")
	req.Header.Set("User-Agent", UserAgent)
	for name, value := range headers {
		req.Header.Set(name, value)
	}
	if r.APIKey != "" {
		req.Header.Set("Authorization", "Bearer "+r.APIKey)
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0, nil, withoutURL(err)
	}
	defer resp.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(resp.Body, maxReplyBytes))
	return resp.StatusCode, reply, err
}

func withoutURL(err error) error {
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		return wrapped.Err
	}
	return err
}

func refusal(to target, status int, body []byte) *Failure {
	switch status {
	case http.StatusUnauthorized, http.StatusForbidden:
		return to.unsure("got status %d: the API key is missing or wrong", status)
	case http.StatusTooManyRequests, http.StatusServiceUnavailable:
		return to.unsure("got status %d: %s", status, quote(body))
	default:
		return to.failure("got status %d: %s", status, quote(body))
	}
}

// quote returns the message of an error in vLLM's or SGLang's form, or else the body, as one short line.
func quote(body []byte) string {
	var reply struct {
		Message string
		Error   struct{ Message string }
	}
	_ = json.Unmarshal(body, &reply)
	text := []rune(strings.Join(strings.Fields(cmp.Or(reply.Error.Message, reply.Message, string(body))), " "))
	if len(text) > maxQuote {
		return string(text[:maxQuote]) + "…"
	}
	return cmp.Or(string(text), "no message")
}
