//go:build deploy

package deploy

import (
	"strconv"
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
	"github.com/kvregistry/kvregistry/internal/testkit"
	"github.com/kvregistry/kvregistry/internal/testkit/enginetest"
	"github.com/kvregistry/kvregistry/internal/testkit/registrytest"
)

func TestSlurmJobIsOneBootOnTwoNodesAndAnotherWhenRequeued(t *testing.T) {
	t.Parallel()
	url := registrytest.Start(t, registrytest.Options{}).URL
	fleet, o := enginetest.NewFleet(t, url), enginetest.NewOptions(t, engine.Prefill, engine.SGLang)
	o.Recorded = map[string]any{"served_model_name": "a model"}
	env := append(standInEnv(t, o), "KVREGISTRY_SERVER="+url, "KVREGISTRY_DRAIN_DELAY=0s",
		"PORT="+strconv.Itoa(o.Port), "BOOTSTRAP_PORT="+strconv.Itoa(o.BootstrapPort),
		"SLURM_JOB_NAME=prefill-0", "SLURM_JOB_ID=41", "SLURM_JOB_NUM_NODES=2", "SLURM_JOB_NODELIST=127.0.0.1,127.0.0.2")
	last := &engine.Summary{}
	for range 2 {
		job := testkit.Run(t, env, "slurm/engine.sbatch", "prefill", "a model", "--tp-size", "16")
		job.Await(`--model-path a model .* --enable-metrics .* --node-rank 1 .* --tp-size 16\n`)
		last = fleet.Await("prefill-0", engine.Ready, enginetest.After(last), func(*engine.Summary) bool {
			status, err := fleet.Status(t.Context())
			return err == nil && status.Leases == 2
		})
		if last.Endpoint != o.URL() || last.Model.Name != "a model" {
			t.Errorf("registered as %+v", last)
		}
		job.Terminate()
		if reason := fleet.Await("prefill-0", engine.Down).Reason; reason != engine.ReasonStopped {
			t.Errorf("the boot ended as %s", reason)
		}
	}
	if job := testkit.Run(t, env, "slurm/engine.sbatch"); job.Wait() != 2 || !strings.Contains(job.Output(), "usage:") {
		t.Errorf("without arguments: %s", job.Output())
	}
}
