//go:build deploy

package deploy

import (
	"regexp"
	"testing"
	"time"

	"github.com/kvregistry/kvregistry/internal/testkit"
)

// test/slurm runs the scripts.
func TestSlurmsWarningCoversTheDrainAndTheEnginesOwnStop(t *testing.T) {
	t.Parallel()
	seconds := func(pattern string) time.Duration {
		d, err := time.ParseDuration(regexp.MustCompile(pattern).FindStringSubmatch(testkit.ReadFile(t, "slurm/engine.sbatch"))[1] + "s")
		testkit.Check(t, err)
		return d
	}
	if left := seconds(`--signal=URG@(\d+)`) - seconds(`KVREGISTRY_DRAIN_TIMEOUT:-(\d+)s`); left < time.Minute {
		t.Errorf("after the drain, the job leaves its engine %s to stop", left)
	}
}
