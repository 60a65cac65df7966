PYTHON ?= python3
TOOLS := .venv/bin

export KVREGISTRY_TEST_BINARY ?= $(abspath ../bin/kvregistry)

# Most tests sleep through a TTL or an outage, so more of them run at once than there are cores.
TEST_WORKERS ?= 6

.PHONY: test lint format test-transfer test-connectors test-vllm test-vllm-release test-vllm-cpu test-vllm-stack test-sglang \
	test-mooncake test-ascend test-llm-d test-llm-d-on-sglang test-hosts test-slurm test-upstream test-dist wheel binary

test: .venv/ready binary
	$(TOOLS)/pytest -q -n $(TEST_WORKERS) --maxschedchunk 1 $(PYTEST_FLAGS)

lint: .venv/ready
	cd .. && python/$(TOOLS)/ruff check --config python/pyproject.toml .
	cd .. && python/$(TOOLS)/ruff format --check --config python/pyproject.toml .
	$(TOOLS)/mypy src ../examples ../test/upstream

format: .venv/ready
	cd .. && python/$(TOOLS)/ruff check --fix-only --config python/pyproject.toml .
	cd .. && python/$(TOOLS)/ruff format --config python/pyproject.toml .

test-transfer: .venv-transfer/ready binary
	.venv-transfer/bin/python tests/transfer/loopback_only.py .venv-transfer/bin/pytest -q tests/transfer $(PYTEST_FLAGS)

BUILD_WHEEL := $(TOOLS)/python -m build --wheel --outdir ../dist

wheel: .venv/ready
	rm -rf build
	$(BUILD_WHEEL) .

# wheel-amd64 and wheel-arm64 add the static binary that `make dist` has built.
MACHINE_amd64 := x86_64
MACHINE_arm64 := aarch64
wheel-%: .venv/ready
	rm -rf build
	install -D ../dist/kvregistry-linux-$* build/binary/kvregistry
	$(BUILD_WHEEL) -C=--build-option=--plat-name=manylinux2014_$(MACHINE_$*) .; status=$$?; rm -rf build; exit $$status

test-dist: .venv/ready
	$(TOOLS)/pytest -q ../test/dist $(PYTEST_FLAGS)

# A binary that the caller names is used as it is.
binary:
	$(if $(filter file,$(origin KVREGISTRY_TEST_BINARY)),$(MAKE) -C .. build)

.venv/ready: requirements-dev.txt
	$(PYTHON) -m venv --clear .venv
	$(TOOLS)/pip install -q --disable-pip-version-check -r $<
	touch $@

.venv-transfer/ready: requirements-transfer.txt requirements-dev.txt
	$(PYTHON) -m venv --clear .venv-transfer
	.venv-transfer/bin/pip install -q --disable-pip-version-check -c requirements-dev.txt pytest 'numpy==2.2.6'
	.venv-transfer/bin/pip install -q --disable-pip-version-check --no-deps -r $<
	touch $@

# The suites on real engines need Linux on x86-64, Python 3.11 or later and about 30 GB of disk.
# They run on the releases in the plug-ins' table. Name others with VLLM_VERSION, ASCEND_VERSION or SGLANG_VERSION.
tested = $(shell PYTHONPATH=src $(PYTHON) -c 'from kvregistry.plugins.core.versions import TESTED; print(*TESTED["$(1)"]["$(2)"])')
# vLLM's own wheels have no CPU kernels, so whole servers run on this release of another build.
VLLM_CPU_VERSION := 0.32.0
NIXL_VERSIONS = $(or $(VLLM_VERSION),$(filter-out $(VLLM_CPU_VERSION),$(call tested,nixl,vllm)))
MOONCAKE_VERSIONS = $(or $(VLLM_VERSION),$(call tested,mooncake,vllm))
ASCEND_VERSIONS = $(or $(ASCEND_VERSION),$(call tested,ascend,vllm-ascend))
SGLANG_VERSIONS = $(or $(SGLANG_VERSION),$(call tested,sglang,sglang))

VLLM_CPU := .venv-vllm-cpu
UV_INSTALL = .venv-uv/bin/uv pip install -q -p $(@D)
INSTALL_WITH_VLLM = $(UV_INSTALL) -c requirements-dev.txt -c requirements-transfer.txt pytest nixl mooncake-transfer-engine-non-cuda

# Compiling an engine's modules takes most of a boot, so their bytecode is kept even where the environment forbids it.
in_loopback = PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX=$(abspath ../bin/pycache) $(PYTHON) tests/transfer/loopback_only.py
# The model is fetched first, because the tests then see only loopback.
with_model = $(1)/bin/python tests/vllm/model.py && KVREGISTRY_TEST_ENGINE=$(abspath $(1)) $(in_loopback)

test-vllm: test-vllm-release test-vllm-cpu test-vllm-stack
test-connectors: test-mooncake test-ascend

test-vllm-release: $(NIXL_VERSIONS:%=test-nixl-on-%)
test-mooncake: $(MOONCAKE_VERSIONS:%=test-connectors-on-vllm-%)
test-ascend: $(ASCEND_VERSIONS:%=test-connectors-on-ascend-%)
test-sglang: $(SGLANG_VERSIONS:%=test-sglang-on-%)

test-nixl-on-%: .venv-vllm-%/ready binary
	$(call with_model,$(<D)) $(<D)/bin/pytest -q $(PYTEST_FLAGS) tests/vllm/test_connector.py

test-connectors-on-%: .venv-%/ready binary
	$(in_loopback) $(<D)/bin/pytest -q $(PYTEST_FLAGS) tests/connectors

test-vllm-cpu: $(VLLM_CPU)/ready binary
	$(call with_model,$(<D)) $(<D)/bin/pytest -q $(PYTEST_FLAGS) tests/vllm

# These two run the whole stack. The root's makefile installs the routers.
test-vllm-stack: $(VLLM_CPU)/ready .venv/ready binary
	$(call with_model,$(<D)) $(TOOLS)/pytest -q -s $(PYTEST_FLAGS) ../test/engines/test_vllm*.py

test-sglang-on-%: .venv-sglang-%/ready .venv/ready binary
	$(call with_model,$(<D)) $(TOOLS)/pytest -q -s $(PYTEST_FLAGS) ../test/engines/test_sglang*.py

test-llm-d-on-sglang: .venv-sglang-$(lastword $(SGLANG_VERSIONS))/ready .venv/ready binary
	$(call with_model,$(<D)) $(TOOLS)/pytest -q -s $(PYTEST_FLAGS) ../test/engines/test_kv_events_sglang.py

test-llm-d: $(VLLM_CPU)/ready .venv/ready binary test-llm-d-on-sglang
	$(call with_model,$(<D)) $(TOOLS)/pytest -q -s $(PYTEST_FLAGS) ../test/engines/test_llmd*.py

test-hosts: .venv-sglang-$(lastword $(SGLANG_VERSIONS))/ready .venv/ready binary
	$(call with_model,$(<D)) $(TOOLS)/pytest -q -s $(PYTEST_FLAGS) ../test/engines/test_hosts*.py

test-slurm: .venv/ready binary
	../test/slurm/isolated $(TOOLS)/pytest -q -s $(PYTEST_FLAGS) ../test/slurm

test-upstream: .venv/ready binary
	PYTHONPATH=src $(TOOLS)/python ../test/upstream/newest.py

.PRECIOUS: .venv-vllm-%/ready .venv-ascend-%/ready .venv-sglang-%/ready

# uv, because pip cannot override a dependency's pin.
.venv-uv/ready:
	$(PYTHON) -m venv --clear .venv-uv
	.venv-uv/bin/pip install -q --disable-pip-version-check uv==0.13.15
	touch $@

.venv-vllm-%/ready: .venv-uv/ready requirements-transfer.txt
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(INSTALL_WITH_VLLM) vllm==$*
	touch $@

$(VLLM_CPU)/ready: .venv-uv/ready requirements-transfer.txt tests/vllm/requirements-cpu.txt tests/vllm/overrides-cpu.txt
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(INSTALL_WITH_VLLM) -r tests/vllm/requirements-cpu.txt --override tests/vllm/overrides-cpu.txt
	touch $@

# vllm-ascend X.Y.ZrcN is for vLLM X.Y.Z. Its dependencies need an NPU, and its connectors import without them.
.venv-ascend-%/ready: .venv-uv/ready requirements-transfer.txt
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(INSTALL_WITH_VLLM) vllm==$(firstword $(subst rc, ,$(subst .post, ,$*)))
	$(UV_INSTALL) --no-deps vllm-ascend==$*
	touch $@

.venv-sglang-%/ready: .venv-uv/ready ../test/engines/requirements-sglang.txt
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(UV_INSTALL) --no-deps sglang==$* -r ../test/engines/requirements-sglang.txt
	touch $@
