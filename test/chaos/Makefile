# The root Makefile calls this with KVREGISTRY_TEST_BINARY set. See docs/reliability.md.
SEED ?= 1
FAULTS ?= 200
OPERATIONS ?= 100000
EVIDENCE ?= $(abspath ../../bin/chaos-evidence)

.PHONY: chaos faults mutants
.NOTPARALLEL:

chaos: mutants faults

faults:
	go run ./cmd/chaos -seed $(SEED) -faults $(FAULTS) -operations $(OPERATIONS) -evidence $(EVIDENCE)

mutants:
	go run ./cmd/chaos -seed $(SEED) -mutants
