package operate

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/kvregistry/kvregistry/client"
	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/retry"
)

// AwaitIdle returns once each of the drained boots has no work left, or has ended. It waits out an
// outage. Its error names the engines that are still busy at the timeout, and those of which nobody can tell.
func AwaitIdle(ctx context.Context, c *client.Client, drained []engine.Summary, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var problems []error
	for {
		var busy []engine.Summary
		for _, was := range drained {
			now, freshness, err := c.In(was.Namespace).Get(ctx, was.Name)
			if err != nil || freshness.Stale || !freshness.Settled && now.Work != engine.Idle {
				busy = append(busy, was)
			} else if done, err := isDone(&was, now); err != nil {
				problems = append(problems, err)
			} else if !done {
				busy = append(busy, was)
			}
		}
		drained = busy
		if len(busy) == 0 {
			return errors.Join(problems...)
		}
		if !retry.Sleep(ctx, waitInterval) {
			names := make([]string, len(busy))
			for i := range busy {
				names[i] = busy[i].Name
			}
			return errors.Join(append(problems, fmt.Errorf("stopped waiting, with work perhaps left in %s", strings.Join(names, ", ")))...)
		}
	}
}

func isDone(was, now *engine.Summary) (bool, error) {
	switch {
	case now.BootID != was.BootID, now.EndedForGood(), now.Provisional, now.Work == engine.Idle:
		return true, nil
	case now.DrainingSince().IsZero():
		return false, fmt.Errorf("%s was put back into routing meanwhile", now.Name)
	case now.Work == "":
		return false, fmt.Errorf("%s is drained, but nobody can tell when it has no work left: that takes an agent beside vLLM or SGLang",
			now.Name)
	default:
		return false, nil
	}
}
