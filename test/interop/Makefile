# Runs the agent and the feeds against the real upstream packages, on loopback.
# The tests build the binary unless KVREGISTRY_TEST_BINARY names one.

PYTHON ?= python3
PIP := .venv/bin/pip --quiet --disable-pip-version-check
GO_TEST := go test -tags interop -count=1 -parallel 4 -timeout 15m -v

# An engine's wheel is only read, never installed, so it need not suit this machine.
SGLANG := 0.4.7 0.5.6 0.5.10 0.5.23
VLLM := 0.33.0
WHEEL_TAGS := --python-version 3.11 --platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64
SGLANG_WHEELS := $(SGLANG:%=.venv-wheels/sglang-%)

.PHONY: test test-ci clean

test: .venv/installed $(SGLANG_WHEELS) .venv-wheels/vllm-$(VLLM)
	$(GO_TEST) .

# All but the test that needs vLLM's wheel, of 336 MB.
test-ci: .venv/installed $(SGLANG_WHEELS)
	$(GO_TEST) -skip TestMirrorsVLLM .

.venv/installed: requirements.txt
	$(PYTHON) -m venv --clear .venv
	$(PIP) install --no-compile -r requirements.txt
	touch $@

.venv-wheels/%: | .venv/installed
	rm -rf $@.part
	$(PIP) download --no-deps --only-binary :all: $(WHEEL_TAGS) --dest $@.part '$(subst -,==,$*)'
	mv $@.part $@

clean:
	rm -rf .venv .venv-wheels
