PYTHON ?= python3
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)
GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT := bin/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint
LLM_D_VERSION := v1.0.0
LLM_D := bin/llm-d-$(LLM_D_VERSION)
HELM_VERSION := 4.2.0
HELM := bin/helm-$(HELM_VERSION)/bin
KUBERNETES_VERSION := 1.34.3
KUBERNETES := bin/kubernetes-$(KUBERNETES_VERSION)/bin
PIP := pip -q --disable-pip-version-check
# `make lint` runs vet, which would analyse every dependency again here.
GO_TEST := go test -vet=off
# .ci/run sets RACE=-race. The race detector needs a second build of every dependency.
RACE ?=

# The tests that start real processes all use this one build.
export KVREGISTRY_TEST_BINARY := $(CURDIR)/bin/kvregistry

.PHONY: build run dist lint clean test test-go test-python test-transfer test-connectors test-vllm test-sglang test-upstream test-llm-d test-hosts test-slurm standin \
	test-kubernetes test-dist test-dashboard test-openapi test-deploy test-interop test-interop-ci test-cluster test-stress test-recovery \
	test-properties test-feed-simulation test-mutants chaos bench bench-smoke

build:
	go build -o bin/kvregistry ./cmd/kvregistry

run: build
	bin/kvregistry serve $(ARGS)

dist:
	rm -rf dist
	for arch in amd64 arm64; do \
	  CGO_ENABLED=0 GOOS=linux GOARCH=$$arch go build -trimpath -o dist/kvregistry-linux-$$arch \
	    -ldflags "-s -w -X $$(go list -m)/internal/version.stamped=$(VERSION)" ./cmd/kvregistry || exit; \
	done
	$(MAKE) -j1 -C python wheel wheel-amd64 wheel-arm64
	cd dist && shasum=$$(command -v sha256sum || echo shasum -a 256) && $$shasum kvregistry* > SHA256SUMS

lint: $(GOLANGCI_LINT)
	$(GOLANGCI_LINT) run
	$(MAKE) -C python lint

$(GOLANGCI_LINT):
	GOBIN=$(CURDIR)/$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)

clean:
	rm -rf bin dist

test: test-go test-python

# The tests mostly wait for leases and timeouts, so more run at once than there are cores.
# plan and the feed's simulation start no goroutine, and the race detector would only slow them tenfold.
test-go: build
	$(GO_TEST) ./plan
	$(GO_TEST) -run Invariants ./test/feed
	$(GO_TEST) $(RACE) -p 4 -parallel 8 $$(go list ./... | grep -v '/plan$$\|/test/chaos$$\|/test/feed$$')

# These run alone, as a starved etcd is one long fault.
test-cluster: build
	$(GO_TEST) $(RACE) -parallel 4 ./test/chaos

# plan's properties, on five times as many random cases as in `make test`.
test-properties:
	$(GO_TEST) ./plan -rapid.checks 5000

# The feed's simulation on many more seeds, and then with faults planted in the feed.
test-feed-simulation:
	$(GO_TEST) -count=1 -timeout 30m -v ./test/feed -runs 5000

test-python: build
	$(MAKE) -C python test

test-transfer: build
	$(MAKE) -C python $@

# These also need the routers.
test-connectors test-sglang test-vllm test-upstream: build test/interop/.venv/ready
	$(MAKE) -C python $@

standin:
	go build -o bin/standin ./internal/testkit/enginetest/standin

test-hosts: build standin test/interop/.venv/ready
	go build -o bin/etcd ./internal/testkit/testcluster/etcd
	$(MAKE) -C python $@

test-slurm: build standin test/interop/.venv/ready
	$(MAKE) -C python $@

test-llm-d: build standin $(LLM_D)/epp test/engines/.venv/ready
	KVREGISTRY_TEST_LLM_D=$(CURDIR)/$(LLM_D) $(MAKE) -C python $@

# llm-d needs a newer Go than kvregistry does, which go fetches for this command alone.
$(LLM_D)/epp:
	GOBIN=$(CURDIR)/$(@D) GOTOOLCHAIN=go1.27.3 CGO_ENABLED=0 \
	  go install $(foreach program,epp pd-sidecar,github.com/llm-d/llm-d-router/cmd/$(program)@$(LLM_D_VERSION))

test-dist: dist
	$(MAKE) -C python $@

test-dashboard test-openapi: build
	$(MAKE) -C test/acceptance $@

test-deploy: build deploy/.venv/ready $(HELM)/helm
	promtool check config --syntax-only deploy/prometheus/prometheus.yaml
	promtool check rules deploy/prometheus/alerts.yaml
	promtool test rules deploy/prometheus/alerts_test.yaml
	shellcheck deploy/slurm/*.sbatch test/slurm/isolated
	PATH="$(CURDIR)/$(HELM):$$PATH" $(GO_TEST) -count=1 -parallel 8 -tags deploy ./deploy

# ARGS=-artifacts keeps the containers' logs.
test-kubernetes: build standin $(HELM)/helm $(KUBERNETES)/kubectl $(LLM_D)/epp test/interop/.venv/ready test/engines/.venv/ready
	go build -o bin/etcd ./internal/testkit/testcluster/etcd
	KVREGISTRY_TEST_ETCD=$(CURDIR)/bin/etcd PATH="$(CURDIR)/$(HELM):$(CURDIR)/$(KUBERNETES):$(CURDIR)/$(LLM_D):$$PATH" \
	  $(GO_TEST) -count=1 -tags kubernetes -timeout 30m -v -outputdir $(CURDIR)/bin $(ARGS) ./test/kubernetes

$(HELM)/helm:
	micromamba create -q -y -p $(abspath $(@D)/..) -c conda-forge kubernetes-helm=$(HELM_VERSION)

$(KUBERNETES)/kubectl:
	micromamba create -q -y -p $(abspath $(@D)/..) -c conda-forge $(foreach part,server client,kubernetes-$(part)=$(KUBERNETES_VERSION))

deploy/.venv/ready test/interop/.venv/ready test/engines/.venv/ready: %/.venv/ready: %/requirements.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/$(PIP) install --no-compile -r $<
	touch $@

# An engine's wheel is only read, never installed, so it need not suit this machine.
WHEELS := test/interop/.venv-wheels
WHEEL_TAGS := --python-version 3.11 --platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64
SGLANG := 0.5.10 1.0.1
VLLM := 0.36.0

# test-interop-ci leaves out the test that needs vLLM's large wheel.
test-interop: $(WHEELS)/vllm-$(VLLM)
test-interop-ci: INTEROP_FLAGS := -skip TestMirrorsVLLM
test-interop test-interop-ci: build test/interop/.venv/ready $(SGLANG:%=$(WHEELS)/sglang-%)
	$(GO_TEST) -tags interop -count=1 -parallel 4 -timeout 15m -v $(INTEROP_FLAGS) ./test/interop

$(WHEELS)/%: | test/interop/.venv/ready
	rm -rf $@.part
	test/interop/.venv/bin/$(PIP) download --no-deps --only-binary :all: $(WHEEL_TAGS) --dest $@.part '$(subst -,==,$*)'
	mv $@.part $@

# Each test loads the whole machine, so they run one at a time.
# test-recovery has only those that run the manual's commands.
test-recovery: STRESS_FLAGS := -run '^TestTheManual'
test-stress test-recovery: build
	$(GO_TEST) -count=1 -tags stress -timeout 25m -v $(STRESS_FLAGS) ./test/stress

# docs/internals.md describes the fault run.
SEED ?= 1
FAULTS ?= 200
OPERATIONS ?= 100000
EVIDENCE ?= $(CURDIR)/bin/chaos-evidence

test-mutants:
	go run ./test/chaos/cmd/chaos -seed $(SEED) -mutants

chaos: build test-mutants
	go run ./test/chaos/cmd/chaos -seed $(SEED) -faults $(FAULTS) -operations $(OPERATIONS) -evidence $(EVIDENCE)

# The smoke run has every measure, too small and too short for its figures to mean anything.
bench-smoke: BENCH_SIZE := -scale 0.01 -repeats 1 -round 150ms -hold 500ms -starve 1s -connections 8 -pool 16
bench bench-smoke: build $(WHEELS)/sglang-1.0.1
	go mod download # The benchmark builds etcd where there is no network.
	go build -o bin/bench ./bench
	bin/bench $(BENCH_SIZE) $(ARGS)
