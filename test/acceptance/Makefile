PYTHON ?= python3

.PHONY: test-dashboard test-openapi screenshot

test-dashboard: .venv/ready
	.venv/bin/pytest -q dashboard $(PYTEST_FLAGS)

test-openapi: .venv/ready
	.venv/bin/pytest -q -s test_openapi.py $(PYTEST_FLAGS)

screenshot: .venv/ready
	PYTHONPATH=.:../../python/tests .venv/bin/python dashboard/screenshot.py ../../docs/images

.venv/ready: requirements.txt
	$(PYTHON) -m venv --clear .venv
	.venv/bin/pip install -q --disable-pip-version-check --no-compile -r $<
	touch $@
