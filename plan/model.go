package plan

import (
	"strings"

	"github.com/kvregistry/kvregistry/engine"
)

// defaultBranch is the revision of an engine that names none. It moves, so it vouches for no weights.
const defaultBranch = "main"

func pinned(m *engine.Model) bool { return m.Revision != "" && m.Revision != defaultBranch }

// samePin reports whether the operator gave both models one revision, and so said that they belong together.
func samePin(a, b *engine.Model) bool { return pinned(a) && a.Revision == b.Revision }

// oneSidedRevision reports whether one model is pinned and the other names no revision.
func oneSidedRevision(a, b *engine.Model) bool {
	return pinned(a) && b.Revision == "" || pinned(b) && a.Revision == ""
}

// sameMethod reports whether two digests of weights can be compared. One with no colon has the empty method.
func sameMethod(a, b string) bool {
	return a[:strings.IndexByte(a, ':')+1] == b[:strings.IndexByte(b, ':')+1]
}

// checkModel has the rules on which weights the engines run.
func (p *pair) checkModel() {
	a, b := &p.producer.Model, &p.consumer.Model
	if a.Name != b.Name {
		p.fail(ModelMismatch, subject{"model.name", a.Name, b.Name}, mustBeEqual)
	}
	switch {
	case differ(a.Revision, b.Revision):
		p.fail(ModelMismatch, subject{"model.revision", a.Revision, b.Revision}, mustBeEqual)
	case oneSidedRevision(a, b):
		p.doubt(ModelMismatch, subject{"model.revision", a.Revision, b.Revision},
			"give both the same revision if they run the same weights")
	}
	if !differ(a.Weights, b.Weights) {
		return
	}
	switch weights := (subject{"model.weights", a.Weights, b.Weights}); {
	case !sameMethod(a.Weights, b.Weights):
		p.doubt(ModelMismatch, weights, "digests of two methods cannot be compared, as with another quantization")
	case samePin(a, b):
		p.doubt(ModelMismatch, weights, "the checkpoints differ, though both give one revision")
	default:
		p.fail(ModelMismatch, weights, "the checkpoints differ; if their KV is interchangeable, give both one revision other than main")
	}
}

func (p *pair) checkContextLength() {
	if a, b := p.producer.Model.ContextLength, p.consumer.Model.ContextLength; differ(a, b) {
		p.doubt(ModelMismatch, subject{"model.context_length", a, b}, "one side refuses a longer request, and the other may wait for it")
	}
}
