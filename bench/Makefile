# ARGS go to the program, as in: make bench ARGS='-only lookup -profile /tmp/profiles'

KVREGISTRY_TEST_BINARY ?= $(abspath ../bin/kvregistry)
BENCH := ../bin/bench -root .. -binary $(KVREGISTRY_TEST_BINARY)

.PHONY: bench bench-smoke program

bench: program
	$(BENCH) $(ARGS)

# Every measure, too small and too short for its figures to mean anything.
bench-smoke: program
	$(BENCH) -scale 0.01 -repeats 1 -round 150ms -hold 500ms -big-hold 500ms -connections 8 -pool 16 $(ARGS)

program:
	go build -o ../bin/bench .
