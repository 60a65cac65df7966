name: Scheduled

# These take too long for every push.
on:
  schedule:
    - cron: "23 3 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  suites:
    strategy:
      fail-fast: false
      matrix:
        target: [test-stress, test-properties, test-feed-simulation, test-openapi, test-transfer, test-interop, test-slurm, test-kubernetes, test-dist]
    runs-on: ubuntu-24.04
    # The Debian packages that .ci/run installs are Debian 12's. The options let tests make namespaces and mounts.
    container:
      image: golang:1.26-bookworm
      options: --cap-add SYS_ADMIN --cap-add NET_ADMIN --security-opt apparmor=unconfined --security-opt seccomp=unconfined --security-opt systempaths=unconfined
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$PWD"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: bash .ci/run ${{ matrix.target }}

  engines:
    strategy:
      fail-fast: false
      matrix:
        target: [test-connectors, test-sglang, test-vllm, test-llm-d, test-hosts, test-upstream]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Make room for the engines, on disk and in memory
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
          sudo fallocate -l 12G /mnt/engines.swap
          sudo chmod 600 /mnt/engines.swap
          sudo mkswap /mnt/engines.swap
          sudo swapon /mnt/engines.swap
      - name: Install Mooncake's libraries, and allow a network namespace
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends libibverbs1 libnuma1 libcurl4t64
          sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: make ${{ matrix.target }} PYTEST_FLAGS="--basetemp $RUNNER_TEMP/engines"
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: logs-${{ matrix.target }}
          path: |
            ${{ runner.temp }}/engines/**/*.log
            bin/upstream/**/*.log
