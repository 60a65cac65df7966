GOLANGCI_LINT_VERSION := v2.15.0
GOLANGCI_LINT := bin/golangci-lint-$(GOLANGCI_LINT_VERSION)/golangci-lint

# The tests that start real processes all use this one build.
export KVREGISTRY_TEST_BINARY := $(CURDIR)/bin/kvregistry

.PHONY: build run test test-go test-python test-transfer test-interop test-interop-ci test-vllm lint clean

build:
	go build -o bin/kvregistry ./cmd/kvregistry

run: build
	bin/kvregistry serve $(ARGS)

test: test-go test-python

# The tests mostly wait for leases and timeouts, so more run at once than there
# are cores. The cluster's go last and alone, as a starved etcd is one long fault.
test-go: build
	go test -race -p 4 -parallel 8 $$(go list ./... | grep -v '/test/chaos$$')
	go test -race -parallel 8 ./test/chaos

test-python: build
	$(MAKE) -C python test

test-transfer test-vllm: build
	$(MAKE) -C python $@

test-interop: build
	$(MAKE) -C test/interop test

test-interop-ci: build
	$(MAKE) -C test/interop test-ci

lint: $(GOLANGCI_LINT)
	$(GOLANGCI_LINT) run
	$(MAKE) -C python lint

$(GOLANGCI_LINT):
	GOBIN=$(CURDIR)/$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_LINT_VERSION)

clean:
	rm -rf bin dist

# Each of these has its own Makefile, beside what it runs.
.PHONY: chaos bench bench-smoke test-dashboard test-openapi test-deploy dist

chaos: build
	$(MAKE) -C test/chaos chaos

bench bench-smoke: build
	$(MAKE) -C bench $@

test-dashboard test-openapi: build
	$(MAKE) -C test/acceptance $@

test-deploy dist:
	$(MAKE) -C deploy $@
