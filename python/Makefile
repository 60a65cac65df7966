PYTHON ?= python3
ROOT := $(abspath ..)
TOOLS := .venv/bin

ifeq ($(KVREGISTRY_TEST_BINARY),)
KVREGISTRY_TEST_BINARY := $(ROOT)/bin/kvregistry
BUILD_BINARY := cd "$(ROOT)" && go build -o bin/kvregistry ./cmd/kvregistry
endif
export KVREGISTRY_TEST_BINARY

# Most tests sleep through a TTL or an outage, so more of them run at once than there are cores.
TEST_WORKERS ?= 6

.PHONY: test lint format test-transfer wheel binary

test: .venv/ready binary
	$(TOOLS)/pytest -q -n $(TEST_WORKERS) --maxschedchunk 1 $(PYTEST_FLAGS)

lint: .venv/ready
	cd .. && python/$(TOOLS)/ruff check --config python/pyproject.toml .
	cd .. && python/$(TOOLS)/ruff format --check --config python/pyproject.toml .
	$(TOOLS)/mypy src bench ../examples

format: .venv/ready
	cd .. && python/$(TOOLS)/ruff check --fix-only --config python/pyproject.toml .
	cd .. && python/$(TOOLS)/ruff format --config python/pyproject.toml .

test-transfer: .venv-transfer/ready binary
	.venv-transfer/bin/python tests/transfer/loopback_only.py .venv-transfer/bin/pytest -q tests/transfer $(PYTEST_FLAGS)

wheel: .venv/ready
	rm -rf build
	$(TOOLS)/python -m build --wheel --outdir ../dist .

binary:
	$(BUILD_BINARY)

.venv/ready: requirements-dev.txt
	$(PYTHON) -m venv --clear .venv
	$(TOOLS)/pip install -q --disable-pip-version-check -r $<
	touch $@

.venv-transfer/ready: requirements-transfer.txt requirements-dev.txt
	$(PYTHON) -m venv --clear .venv-transfer
	.venv-transfer/bin/pip install -q --disable-pip-version-check -c requirements-dev.txt pytest 'numpy==2.2.6'
	.venv-transfer/bin/pip install -q --disable-pip-version-check --no-deps -r $<
	touch $@

-include vllm.mk
