// Package clientfile reads the files from which a client takes its token and its servers.
// testdata/client-files.json has the cases, which the Python client shares. No error quotes
// a file, as even the one for servers may hold a token by mistake.
package clientfile

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/internal/reload"
	"github.com/kvregistry/kvregistry/internal/textfile"
)

// quiet is how long a changed file must be left alone, as half of a URL or a list is valid too.
const quiet = time.Second

// tokenPrefix starts what `kvregistry token` prints.
const tokenPrefix = "kvr_"

var (
	lineBreak = regexp.MustCompile(`\r\n|\r|\n`)
	comment   = regexp.MustCompile(`(^|[ \t])#.*`)
	validText = regexp.MustCompile(`^[!-~]+$`)
	cutToken  = regexp.MustCompile(`^(k|kv|kvr|` + tokenPrefix + `[a-z2-7]{0,25})$`)
	serverURL = regexp.MustCompile(`^(?i:https?://)?(?:[\w.-]+|\[([0-9A-Fa-f:.]+)\])(?::(\d{1,5}))?(?:/[\w.~/-]*)?$`)
)

// Token is a file with one token.
func Token(path string) reload.Source[string] { return source("token", path, parseToken) }

// Servers is a file with the replicas' URLs.
func Servers(path string) reload.Source[[]string] { return source("servers", path, parseServers) }

func source[T any](what, path string, parse func([]byte) (T, error)) reload.Source[T] {
	return reload.Source[T]{What: what, Paths: []string{path}, Quiet: quiet, Parse: func(files [][]byte) (T, error) { return parse(files[0]) }}
}

func parseToken(data []byte) (token string, err error) {
	for i, line := range lines(data) {
		switch {
		case line == "":
			continue
		case token != "":
			return "", fmt.Errorf("line %d is a second token: want one", i+1)
		case !validText.MatchString(line) || strings.ContainsAny(line, `"',;`) || strings.HasPrefix(line, "KVREGISTRY_"):
			return "", fmt.Errorf("line %d is not a token: want it alone, with no name, quotes or spaces", i+1)
		case cutToken.MatchString(line):
			return "", fmt.Errorf("line %d is only the start of a token", i+1)
		}
		token = line
	}
	if token == "" {
		return "", errors.New("the file has no token")
	}
	return token, nil
}

func parseServers(data []byte) (servers []string, err error) {
	for i, line := range lines(data) {
		for _, given := range strings.FieldsFunc(line, func(r rune) bool { return strings.ContainsRune(",; \t", r) }) {
			if !isServer(given) {
				return nil, fmt.Errorf("line %d has something other than a URL such as http://127.0.0.1:7600", i+1)
			}
			scheme, rest, found := strings.Cut(given, "://")
			if !found {
				scheme, rest = "http", given
			}
			if url := strings.ToLower(scheme) + "://" + strings.TrimRight(rest, "/"); !slices.Contains(servers, url) {
				servers = append(servers, url)
			}
		}
	}
	if len(servers) == 0 {
		return nil, errors.New("the file has no server")
	}
	return servers, nil
}

// isServer refuses a token, which would otherwise pass for a host and be sent to DNS, and the dash of a YAML list.
func isServer(given string) bool {
	m := serverURL.FindStringSubmatch(given)
	if m == nil || strings.HasPrefix(given, tokenPrefix) || strings.HasPrefix(given, "-") {
		return false
	}
	if address, _ := netip.ParseAddr(m[1]); m[1] != "" && !address.Is6() {
		return false
	}
	port, _ := strconv.Atoi(m[2])
	return m[2] == "" || port >= 1 && port <= 65535
}

// lines returns every line, without its comment and the blanks around it.
func lines(data []byte) []string {
	all := lineBreak.Split(strings.ReplaceAll(string(textfile.ToUTF8(data)), "\u00a0", " "), -1)
	for i, line := range all {
		all[i] = strings.Trim(comment.ReplaceAllString(strings.TrimPrefix(line, "\ufeff"), ""), " \t")
	}
	return all
}
