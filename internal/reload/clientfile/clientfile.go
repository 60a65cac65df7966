// Package clientfile reads a client's token file and server file, and parses servers' URLs.
// testdata/client-files.json has the cases, which the Python client shares. No error quotes
// a file, as even the one for servers may hold a token by mistake.
package clientfile

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/internal/reload"
)

// quiet is how long a changed file must be left alone, as half of a URL or a list is valid too.
const quiet = time.Second

const wantURL = "a URL such as http://127.0.0.1:7600"

var (
	lineBreak = regexp.MustCompile(`\r\n|\r|\n`)
	// wordPattern also ends a word at a pasted no-break space, and at the byte order mark of a file that was appended.
	wordPattern = regexp.MustCompile(`[^ \t\r\n,;\x{a0}\x{feff}]+`)
	notInToken  = regexp.MustCompile(`[^!-~]|["']|^KVREGISTRY_`)
	// cutToken is the start of what `kvregistry token` prints.
	cutToken = regexp.MustCompile(`^(k|kv|kvr|kvr_[a-z2-7]{0,25})$`)
	// serverURL has the scheme, the host, an IPv6 address without its zone, the port and the path.
	serverURL = regexp.MustCompile(`^(?i:(https?)://)?(\w[\w.-]*|\[([0-9A-Fa-f:.]+)(?:%[\w.-]+)?\])(:\d{1,5})?(/[\w.~/:%+=-]*)?$`)
)

// Token is a file with one token.
func Token(path string) reload.Source[string] { return source("token", path, parseToken) }

// Servers is a file with the replicas' URLs.
func Servers(path string) reload.Source[[]string] { return source("servers", path, parseServers) }

func source[T any](what, path string, parse func([]word) (T, error)) reload.Source[T] {
	return reload.Source[T]{
		What: what, Paths: []string{path}, Quiet: quiet,
		Parse: func(files [][]byte) (T, error) { return parse(words(files[0])) },
	}
}

// ParseServers reads the value of a flag or a variable. Unlike a file's, its errors quote the URL.
func ParseServers(list string) (servers []string, err error) {
	if strings.Contains(list, "@") {
		return nil, errors.New("a server has credentials in its URL: use a token instead")
	}
	for _, given := range wordPattern.FindAllString(list, -1) {
		if url, ok := parseURL(given); !ok {
			return nil, fmt.Errorf("the server is %q: want %s", given, wantURL)
		} else if !slices.Contains(servers, url) {
			servers = append(servers, url)
		}
	}
	if len(servers) == 0 {
		return nil, fmt.Errorf("the list of servers is %q: want %s", list, wantURL)
	}
	return servers, nil
}

// parseURL returns a server's canonical URL. It refuses a token, which would pass for a host and be sent to DNS.
func parseURL(given string) (url string, ok bool) {
	m := serverURL.FindStringSubmatch(given)
	if m == nil || strings.HasPrefix(given, "kvr_") {
		return "", false
	}
	scheme, host, ipv6, port, path := m[1], m[2], m[3], m[4], m[5]
	address, _ := netip.ParseAddr(ipv6)
	number, _ := strconv.Atoi(strings.TrimPrefix(port, ":"))
	ok = (ipv6 == "" || address.Is6()) && (port == "" || number >= 1 && number <= 65535)
	return cmp.Or(strings.ToLower(scheme), "http") + "://" + host + port + strings.TrimRight(path, "/"), ok
}

func parseServers(words []word) (servers []string, err error) {
	for _, w := range words {
		if url, ok := parseURL(w.text); !ok {
			return nil, fmt.Errorf("line %d has something other than %s", w.line, wantURL)
		} else if !slices.Contains(servers, url) {
			servers = append(servers, url)
		}
	}
	if len(servers) == 0 {
		return nil, errors.New("the file has no server")
	}
	return servers, nil
}

func parseToken(words []word) (string, error) {
	if len(words) == 0 {
		return "", errors.New("the file has no token")
	}
	for i, w := range words {
		if i > 0 || notInToken.MatchString(w.text) {
			return "", fmt.Errorf("line %d has more than the token: want one token, with no name or quotes", w.line)
		}
	}
	if cutToken.MatchString(words[0].text) {
		return "", fmt.Errorf("line %d is only the start of a token", words[0].line)
	}
	return words[0].text, nil
}

type word struct {
	text string
	line int
}

// words drops a file's comments, and splits the rest.
func words(data []byte) (all []word) {
	for i, line := range lineBreak.Split(string(data), -1) {
		for _, text := range wordPattern.FindAllString(line, -1) {
			if text[0] == '#' {
				break
			}
			all = append(all, word{text, i + 1})
		}
	}
	return all
}
