package engine

import (
	"cmp"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

var (
	urlCredentials = regexp.MustCompile(`://[^/\s]*@`)
	urlQuery       = regexp.MustCompile(`(://[^\s"?#]*)[?#][^\s"]*`)
)

// withoutURLSecrets takes the credentials, the query and the fragment out of each URL in a text.
func withoutURLSecrets(text string) string {
	if !strings.Contains(text, "://") {
		return text
	}
	return urlQuery.ReplaceAllString(urlCredentials.ReplaceAllString(text, "://"), "$1")
}

// Normalize checks the report, as CodeInvalid, and brings it to canonical form in place. No URL in it keeps a secret.
func (r *FeedReport) Normalize() error {
	r.TTLSeconds = cmp.Or(r.TTLSeconds, DefaultTTL)
	err := firstError(
		CheckName("kind", r.Kind), r.normalizeRouter(),
		checkIdentifier("host", r.Host, MaxFeedText), within("selector", r.Selector.normalize()),
		checkRange("ttl_seconds", r.TTLSeconds, MinTTL, MaxTTL), normalizeFeedText("error", &r.Error), checkCounts("omitted", r.Omitted),
		checkLength("wanted_model", r.WantedModel, MaxFeedText),
		normalizeEach("models", r.Models, MaxFeedModels, (*RouterModel).check),
		normalizeEach("engines", r.Engines, MaxFeedFaults, (*FeedEngine).normalize),
		normalizeEach("problems", r.Problems, MaxFeedProblems, func(text *string) error { return normalizeFeedText("the text", text) }),
	)
	if err == nil && r.Switch != nil {
		err = within("switch", r.Switch.check())
	}
	names := 0
	for i := range r.Models {
		names += len(r.Models[i].Engines)
	}
	if err == nil && names > MaxFeedNames {
		return Errorf(CodeInvalid, "models names %d engines: want at most %d", names, MaxFeedNames)
	}
	return err
}

func (r *FeedReport) normalizeRouter() error {
	r.Router = strings.TrimSpace(r.Router)
	if strings.Contains(r.Router, "://") {
		u, err := url.Parse(r.Router)
		// A password with a slash in it passes for a port and a path. The refusal must not echo it either.
		if err != nil || strings.Contains(u.Path+u.Opaque, "@") {
			return Errorf(CodeInvalid, "router is a malformed URL, or has an @ in its path: want one such as http://192.0.2.1:30000")
		}
		bare := url.URL{Scheme: u.Scheme, Host: strings.ToLower(u.Host), Path: strings.TrimRight(u.Path, "/")}
		r.Router = bare.String()
	}
	if r.Router == "" {
		return invalid("router", r.Router, "want the router's URL, or the path of its file")
	}
	return checkIdentifier("router", r.Router, MaxFeedText)
}

func normalizeEach[T any](field string, items []T, most int, normalize func(*T) error) error {
	if len(items) > most {
		return Errorf(CodeInvalid, "%s has %d entries: want at most %d", field, len(items), most)
	}
	for i := range items {
		if err := normalize(&items[i]); err != nil {
			return within(fmt.Sprintf("%s[%d]", field, i), err)
		}
	}
	return nil
}

func normalizeFeedText(field string, text *string) error {
	*text = withoutURLSecrets(*text)
	return checkLength(field, *text, MaxFeedText)
}

func checkNames(field string, names []string, most int) error {
	return normalizeEach(field, names, most, func(name *string) error { return CheckName("the name", *name) })
}

func checkCounts(field string, counts ...int) error {
	return firstError(checkRange(field, slices.Min(counts), 0, 1<<30), checkRange(field, slices.Max(counts), 0, 1<<30))
}

func normalizeOptionalRole(field string, role *Role) (err error) {
	if *role != "" {
		*role, err = ParseRole(field, string(*role))
	}
	return err
}

func (s *FeedSelector) normalize() error {
	labelled := Spec{Labels: s.Labels}
	err := labelled.normalizeLabels()
	s.Labels = labelled.Labels
	return firstError(err, normalizeOptionalRole("role", &s.Role),
		checkLength("model", s.Model, MaxFeedText), checkLength("revision", s.Revision, MaxFeedText))
}

func (m *RouterModel) check() error {
	return firstError(checkLength("model", m.Model, MaxFeedText), checkNames("engines", m.Engines, MaxFeedNames),
		checkCounts("a count of workers", m.Prefill, m.Decode, m.Both, m.Adding))
}

func (e *FeedEngine) normalize() (err error) {
	if !slices.Contains(FeedStatuses(), e.Status) {
		return invalid("status", string(e.Status), "want one of %q", FeedStatuses())
	}
	if e.BootID != "" {
		e.BootID, err = ParseUUID("boot_id", e.BootID)
	}
	e.Since = e.Since.UTC()
	return firstError(CheckName("name", e.Name), err, normalizeOptionalRole("leg", &e.Leg),
		checkRange("the year of since", e.Since.Year(), 1, 9999),
		normalizeFeedText("against", &e.Against), normalizeFeedText("reason", &e.Reason))
}

func (s *PoolSwitch) check() error {
	return firstError(checkRange("number", s.Number, 1, 1<<30),
		checkNames("old", s.Old, MaxFeedSwitchNames), checkNames("new", s.New, MaxFeedSwitchNames))
}

// FeedText makes any text fit a report: it is valid UTF-8, its URLs have no secrets, and it is cut at MaxFeedText.
func FeedText(text string) string {
	text = strings.ToValidUTF8(withoutURLSecrets(text), "\uFFFD")
	if len(text) <= MaxFeedText {
		return text
	}
	return strings.ToValidUTF8(text[:MaxFeedText-len("…")], "") + "…"
}
