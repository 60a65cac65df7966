package console

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/mattn/go-runewidth"
	"golang.org/x/term"

	"github.com/kvregistry/kvregistry/client"
)

// Printer writes results to Out, and remarks and questions to Err. All that it
// writes goes through Clean.
type Printer struct {
	Out, Err io.Writer
	// Answers is nil when there is nobody to ask.
	Answers io.Reader
	// Width is the terminal's, or 0 when nothing is to be cut.
	Width int
	// AllNamespaces makes it name the namespace of what it writes.
	AllNamespaces bool
	// failed is the first error in writing to Out.
	failed error
}

// NewPrinter fits its output to the terminal, or to $COLUMNS if that is set.
func NewPrinter(in io.Reader, out, errOut io.Writer) *Printer {
	p := &Printer{Out: out, Err: errOut}
	if f, ok := out.(*os.File); ok {
		p.Width, _, _ = term.GetSize(int(f.Fd()))
	}
	if columns, err := strconv.Atoi(os.Getenv("COLUMNS")); err == nil {
		p.Width = columns
	}
	p.Width = max(p.Width, 0)
	if f, ok := in.(*os.File); ok && term.IsTerminal(int(f.Fd())) {
		p.Answers = in
	}
	return p
}

// Name is that of something in a namespace, as results show it.
func (p *Printer) Name(namespace, name string) string {
	return either(p.AllNamespaces && namespace != "", namespace+"/", "") + name
}

// Where names what a command has looked at.
func (p *Printer) Where(namespace string) string {
	return either(p.AllNamespaces, "any namespace", "namespace "+namespace)
}

// Failed returns the first error in writing a result, such as a full disk.
func (p *Printer) Failed() error { return p.failed }

func (p *Printer) write(line string) {
	if _, err := fmt.Fprintln(p.Out, line); p.failed == nil {
		p.failed = err
	}
}

// Line writes one line of a result.
func (p *Printer) Line(format string, args ...any) {
	p.write(strings.TrimRight(Clean(fmt.Sprintf(format, args...)), " "))
}

// Remark writes one line that is not part of the result.
func (p *Printer) Remark(format string, args ...any) {
	fmt.Fprintln(p.Err, Clean(fmt.Sprintf(format, args...)))
}

// Confirm asks a question whose default answer is no. It needs Answers.
func (p *Printer) Confirm(question string) bool {
	fmt.Fprint(p.Err, Clean(question), " [y/N] ")
	answer, _ := bufio.NewReader(p.Answers).ReadString('\n')
	return slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer)))
}

// Caveat warns of an answer that is stale or unsettled.
func (p *Printer) Caveat(f client.Freshness) {
	switch {
	case f.Stale:
		p.Remark("warning: the registry has not heard from etcd for %s, and answered from memory", shortDuration(f.Age))
	case !f.Settled:
		p.Remark("warning: the registry is settling, so live engines may look absent, incomplete or expired")
	}
}

// JSON writes v indented.
func (p *Printer) JSON(v any) { p.encode(v, jsontext.WithIndent("  ")) }

func (p *Printer) encode(v any, options ...json.Options) {
	encoded, err := json.Marshal(v, append(options, json.Deterministic(true))...)
	if err != nil {
		p.failed = err
		return
	}
	// JSON escapes only the first 32 control characters by itself.
	lines := strings.Split(string(encoded), "\n")
	for i, line := range lines {
		lines[i] = escapeUnsafe(line, func(r rune) string { return fmt.Sprintf(`\u%04x`, r) })
	}
	p.write(strings.Join(lines, "\n"))
}

// paragraph writes text after a prefix, wrapped to the terminal with a hanging indent.
func (p *Printer) paragraph(prefix, text string) {
	indent := runewidth.StringWidth(prefix)
	line, empty := prefix, true
	for word := range strings.SplitSeq(Clean(text), " ") {
		if !empty && p.Width > 0 && runewidth.StringWidth(line)+1+runewidth.StringWidth(word) > p.Width {
			p.Line("%s", line)
			line, empty = strings.Repeat(" ", indent), true
		}
		if !empty {
			line += " "
		}
		line, empty = line+word, false
	}
	p.Line("%s", line)
}

// field writes a named value, unless it is empty.
func (p *Printer) field(name, value string) {
	if value != "" {
		p.paragraph(fmt.Sprintf("%-12s", name+":"), value)
	}
}
