package engine

import "strings"

// CanonicalDType gives the same string for two spellings of one dtype, such as
// "bf16" and "torch.bfloat16". It returns "" for "auto", which names no dtype.
// Specs keep the spelling that they were registered with.
func CanonicalDType(dtype string) string {
	dtype = strings.TrimPrefix(strings.ToLower(strings.Trim(dtype, " ")), "torch.")
	switch dtype {
	case "auto":
		return ""
	case "bf16":
		return "bfloat16"
	case "fp16", "half":
		return "float16"
	case "fp32", "float":
		return "float32"
	case "fp8", "float8_e4m3fn":
		return "fp8_e4m3"
	case "float8_e5m2":
		return "fp8_e5m2"
	}
	return dtype
}
