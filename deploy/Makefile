PYTHON ?= python3
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null)
KUBERNETES_VERSION := 1.33

.PHONY: test-deploy dist

test-deploy: .venv/ready
	$(MAKE) -C .. build
	promtool check config --syntax-only prometheus/prometheus.yaml
	promtool check rules prometheus/alerts.yaml
	promtool test rules prometheus/alerts_test.yaml
	.venv/bin/kubernetes-validate --strict --kubernetes-version $(KUBERNETES_VERSION) kubernetes/*.yaml
	shellcheck slurm/engine.sbatch testdata/*
	go test -count=1 -parallel 8 -tags deploy .

dist:
	rm -rf ../dist
	for arch in amd64 arm64; do \
	  CGO_ENABLED=0 GOOS=linux GOARCH=$$arch go build -C .. -trimpath -o dist/kvregistry-linux-$$arch \
	    -ldflags "-s -w -X $$(go list -m)/internal/version.stamped=$(VERSION)" ./cmd/kvregistry || exit; \
	done
	$(MAKE) -C ../python wheel
	cd ../dist && shasum=$$(command -v sha256sum || echo shasum -a 256) && $$shasum kvregistry* > SHA256SUMS

.venv/ready: requirements.txt
	$(PYTHON) -m venv --clear .venv
	.venv/bin/pip install -q --disable-pip-version-check --no-compile -r $<
	touch $@
