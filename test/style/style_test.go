// Package style checks the rules of CONTRIBUTING.md that no linter has.
package style

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

func TestNoStatementHidesInACondition(t *testing.T) {
	files := token.NewFileSet()
	check := func(init ast.Stmt) {
		if assign, ok := init.(*ast.AssignStmt); init != nil && (!ok || assign.Tok != token.DEFINE) {
			t.Errorf("%v: put this statement on a line of its own", files.Position(init.Pos()))
		}
	}
	root, err := testkit.Root()
	testkit.Check(t, err)
	testkit.Check(t, filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() && path != root && (d.Name() == "bin" || strings.HasPrefix(d.Name(), ".")) {
			return filepath.SkipDir
		}
		if err != nil || filepath.Ext(path) != ".go" {
			return err
		}
		file, err := parser.ParseFile(files, path, nil, 0)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.IfStmt:
				check(node.Init)
			case *ast.SwitchStmt:
				check(node.Init)
			}
		}
		return nil
	}))
}
