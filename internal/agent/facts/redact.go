package facts

import (
	"regexp"
	"strings"
)

var (
	// portAndPath matches what follows the scheme in a URL without credentials, whose path may still have an @.
	portAndPath = regexp.MustCompile(`^(\[[^\]]*\]|[^/:@]*)(:\d+)?/`)
	// secretParameter matches the parameters of a query that let their reader in.
	secretParameter = regexp.MustCompile(`(?i)([?&;][^=&;]*(pass|pwd|secret|token|key|sig|credential|auth)[^=&;]*=)[^&;]*`)
)

// Redact removes the credentials from the fields that may hold a model's URL, as every reader of the registry sees them.
func (f Facts) Redact() {
	for _, field := range []string{"model.name", "kv.model_path", "kv.draft_model"} {
		if fact, ok := f[field]; ok {
			fact.Value = redacted(fact.String())
			f[field] = fact
		}
	}
}

// redacted does not use net/url, which refuses or misreads a password with an unescaped / or #.
func redacted(text string) string {
	scheme, rest, isURL := strings.Cut(text, "://")
	if !isURL {
		return text
	}
	rest = secretParameter.ReplaceAllString(rest, "${1}xxxxx")
	if at := strings.LastIndex(rest, "@"); at >= 0 && !portAndPath.MatchString(rest) {
		rest = rest[at+1:]
	}
	return scheme + "://" + rest
}
