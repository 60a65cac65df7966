package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"github.com/invopop/jsonschema"
)

const module = "github.com/kvregistry/kvregistry"

// source is what reflection cannot see: the exported string constants, by name and by type.
type source struct {
	constants map[string]string
	enums     map[string][]any
}

// readSource also gives the packages' doc comments to r.
func readSource(r *jsonschema.Reflector, dirs ...string) (*source, error) {
	src := &source{constants: map[string]string{}, enums: map[string][]any{}}
	for _, dir := range dirs {
		if err := r.AddGoComments(module, dir, jsonschema.WithFullComment()); err != nil {
			return nil, err
		}
		paths, _ := filepath.Glob(dir + "/*.go") // The pattern is well formed.
		for _, path := range paths {
			file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
			if err != nil {
				return nil, err
			}
			for node := range ast.Preorder(file) {
				if spec, ok := node.(*ast.ValueSpec); ok && len(spec.Values) == 1 && spec.Names[0].IsExported() {
					src.add(spec)
				}
			}
		}
	}
	return src, nil
}

func (src *source) add(spec *ast.ValueSpec) {
	literal, ok := spec.Values[0].(*ast.BasicLit)
	if !ok || literal.Kind != token.STRING {
		return
	}
	value, _ := strconv.Unquote(literal.Value) // It has been parsed.
	src.constants[spec.Names[0].Name] = value
	if typ, ok := spec.Type.(*ast.Ident); ok {
		src.enums[typ.Name] = append(src.enums[typ.Name], value)
	}
}

var (
	capitalized = regexp.MustCompile(`\b[A-Z]\w*`)
	camelCase   = regexp.MustCompile(`[a-z][A-Z]`)
)

// prose turns a doc comment into a description, with what JSON has in place of Go's names for fields and constants.
func (src *source) prose(comment string, fields map[string]string) string {
	text := strings.Join(strings.Fields(comment), " ")
	return capitalized.ReplaceAllStringFunc(text, func(word string) string {
		// An acronym such as DP or KV is a plain word, unless it starts the comment.
		if name, ok := fields[word]; ok && (word != strings.ToUpper(word) || strings.HasPrefix(text, word+" ")) {
			return "`" + name + "`"
		}
		if value, ok := src.constants[word]; ok && camelCase.MatchString(word) {
			return "`" + value + "`"
		}
		return word
	})
}
