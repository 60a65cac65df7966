package engine_test

import (
	"strings"
	"testing"

	"github.com/kvregistry/kvregistry/engine"
)

func TestSpellingsOfOneDTypeAreOneValue(t *testing.T) {
	for want, spellings := range map[string]string{
		"":           "auto AUTO",
		"bfloat16":   "bfloat16 bf16 BFloat16 torch.bfloat16",
		"float16":    "float16 fp16 half torch.half",
		"float32":    "float32 fp32 float",
		"fp8_e4m3":   "fp8 fp8_e4m3 torch.float8_e4m3fn",
		"fp8_e5m2":   "fp8_e5m2 float8_e5m2",
		"fp8_ds_mla": "FP8_DS_MLA",
	} {
		for spelling := range strings.FieldsSeq(spellings) {
			if got := engine.CanonicalDType(spelling); got != want {
				t.Errorf("%s: got %q, want %q", spelling, got, want)
			}
		}
	}
}
