package routers

import (
	"cmp"
	"context"
)

// Inspect takes llm-d to be set up as its page in the docs says. The file cannot show whether it obeys the pool label.
func (f *llmd) Inspect(ctx context.Context, _ *Scope) (Contents, error) {
	entries, _, err := f.file.read()
	contents := Contents{Feed: f.Owner, MixesModels: true, PairsBoth: true, Labels: LabelsObeyed, PairsLoneDecoders: true, Atomic: true}
	written := map[llmdBoot]string{}
	for _, e := range entries {
		t, owner := e.target(), e.Labels[labelOwner]
		t.URL = cmp.Or(t.URL, "http://"+e.hostPort())
		contents.Workers = append(contents.Workers, Listed{Target: t, Feed: owner, Mine: owner == f.Owner})
		written[llmdBootOf(t)] = e.Address
	}
	// This also resolves the names of held engines, so that they are ready for a switch.
	contents.Check = func(t Target) error {
		_, _, err := newLLMDEntry(t, f.Namespace, f.Owner)
		if err == nil {
			_, err = f.hosts.address(ctx, llmdBootOf(t), written[llmdBootOf(t)])
		}
		return err
	}
	return contents, err
}
