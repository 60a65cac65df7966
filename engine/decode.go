package engine

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"io"
	"reflect"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/kvregistry/kvregistry/internal/textfile"
)

// lenient accepts numbers in quotes, and line breaks in base64. It is built once,
// as it caches per type.
var lenient = json.JoinOptions(json.RejectUnknownMembers(true), json.WithUnmarshalers(json.JoinUnmarshalers(
	json.UnmarshalFunc(decodeInteger[int]),
	json.UnmarshalFunc(decodeInteger[int64]),
	json.UnmarshalFunc(decodePayload),
)))

// ParseRegistration decodes and normalizes a registration's body. Its errors
// are CodeInvalid or CodeTooLarge, and name the field.
func ParseRegistration(body []byte, limits Limits) (*Registration, error) {
	// The defaults go in first, so that an explicit 0 is seen and refused.
	r := &Registration{TTLSeconds: DefaultTTL, Spec: Spec{Parallel: Parallel{}.WithDefaults()}}
	if err := Unmarshal(body, r, limits); err != nil {
		return nil, err
	}
	if reflect.ValueOf(r.Parallel).IsZero() { // "parallel": null
		r.Parallel = r.Parallel.WithDefaults()
	}
	if err := firstError(checkRange("ttl_seconds", r.TTLSeconds, MinTTL, MaxTTL), r.Parallel.checkSizes()); err != nil {
		return nil, err
	}
	if err := r.Normalize(limits); err != nil {
		return nil, err
	}
	return r, nil
}

// Unmarshal decodes a request's body into v as the server does: it takes a
// byte order mark and numbers as strings, and refuses unknown or repeated
// fields. Its errors are CodeInvalid or CodeTooLarge, and name the field.
func Unmarshal(body []byte, v any, limits Limits) error {
	body = textfile.ToUTF8(body)
	if len(bytes.TrimSpace(body)) == 0 {
		return Errorf(CodeInvalid, "the body is empty: want a JSON object")
	}
	if err := checkShape(body, limits.WithDefaults()); err != nil {
		return err
	}
	if err := json.Unmarshal(body, v, lenient); err != nil {
		return explain(body, err)
	}
	return nil
}

// checkShape refuses, before it is decoded, JSON that is too deep, or that would
// take many times its size in memory, as a million empty workers would.
func checkShape(body []byte, limits Limits) error {
	const slack = 8192 // for the spec, with its extra
	if len(body) < 64<<10 && bytes.Count(body, []byte("{"))+bytes.Count(body, []byte("[")) <= limits.Depth {
		return nil
	}
	longest, fields := int64(max(limits.Workers, limits.Addresses, slack)), 64*limits.Workers+slack
	dec := jsontext.NewDecoder(bytes.NewBuffer(body))
	for {
		if _, err := dec.ReadToken(); err != nil {
			return nil // The end, or an error that decoding will explain.
		}
		kind, length := dec.StackIndex(dec.StackDepth())
		if kind == '{' {
			fields--
		}
		switch {
		case dec.StackDepth() > limits.Depth:
			return OverLimit(CodeInvalid, LimitJSONDepth, "the body nests deeper than the limit of %d levels", limits.Depth)
		case length > longest || fields < 0:
			return OverLimit(CodeTooLarge, LimitWorkers,
				"the body has too many entries at %s: the limits are %d addresses a worker and %d workers an engine",
				fieldName(dec.StackPointer()), limits.Addresses, limits.Workers)
		}
	}
}

func decodeInteger[N int | int64](b []byte, n *N) error {
	if string(b) == "null" {
		return nil
	}
	b = unquote(b)
	if whole, fraction, ok := bytes.Cut(b, []byte(".")); ok && len(bytes.Trim(fraction, "0")) == 0 {
		b = whole
	}
	v, err := strconv.ParseInt(string(b), 10, 64)
	if err != nil {
		return errors.New("want a whole number")
	}
	*n = N(v)
	return nil
}

// decodePayload skips the line breaks that base64(1) writes, which the JSON library refuses.
func decodePayload(b []byte, payload *[]byte) (err error) {
	if string(b) == "null" {
		return nil
	}
	text, err := jsontext.AppendUnquote(nil, b)
	if err != nil {
		return errors.New("want a base64 string")
	}
	*payload, err = base64.StdEncoding.AppendDecode(nil, text)
	return err
}

// explain turns the decoder's error into one that names the field and its value.
func explain(body []byte, err error) error {
	if e, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
		line := 1 + bytes.Count(body[:min(int(e.ByteOffset), len(body))], []byte("\n"))
		switch {
		case errors.Is(e, jsontext.ErrDuplicateName):
			return Errorf(CodeInvalid, "%s is given twice (line %d): remove one", fieldName(e.JSONPointer), line)
		case errors.Is(e, io.ErrUnexpectedEOF):
			return Errorf(CodeInvalid, "the JSON ends early, in %s (line %d)", fieldName(e.JSONPointer), line)
		}
		return Errorf(CodeInvalid,
			"the body is not valid JSON at line %d, byte %d, in %s: %v",
			line, e.ByteOffset, fieldName(e.JSONPointer), e.Err)
	}
	e, ok := errors.AsType[*json.SemanticError](err)
	if !ok {
		return Errorf(CodeInvalid, "the body is not valid JSON: %v", err)
	}
	field := fieldName(e.JSONPointer)
	if errors.Is(e, json.ErrUnknownName) {
		return Errorf(CodeInvalid, "%s is not a known field: check its spelling and place", field)
	}
	if strings.HasSuffix(field, ".payload") { // Payloads are never echoed.
		return Errorf(CodeInvalid, "%s is not base64, with + and / and padding: %v", field, e.Err)
	}
	want := "want " + kindName(e.GoType)
	if e.Err != nil {
		want = e.Err.Error()
	}
	return Errorf(CodeInvalid, "%s is %s: %s", field, valueAt(body, e.ByteOffset), want)
}

// fieldName spells "/workers/0/host" as "workers[0].host".
func fieldName(p jsontext.Pointer) string {
	var name strings.Builder
	for token := range p.Tokens() {
		if _, err := strconv.Atoi(token); err == nil {
			name.WriteString("[" + token + "]")
		} else {
			name.WriteString("." + token)
		}
	}
	return clip(cmp.Or(strings.TrimPrefix(name.String(), "."), "the body"))
}

func valueAt(body []byte, offset int64) string {
	value, _ := jsontext.NewDecoder(bytes.NewBuffer(body[min(int(offset), len(body)):])).ReadValue()
	switch value.Kind() {
	case '{':
		return "an object"
	case '[':
		return "an array"
	default:
		return clip(string(value))
	}
}

func kindName(t reflect.Type) string {
	if t == nil {
		return "another type"
	}
	switch t.Kind() {
	case reflect.String:
		return "a string, in quotes"
	case reflect.Bool:
		return "true or false"
	case reflect.Slice, reflect.Array:
		return "an array"
	default:
		return "an object"
	}
}
