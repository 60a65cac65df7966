version: "2"
run:
  timeout: 10m
  build-tags: [interop, deploy, kubernetes, stress]
  allow-serial-runners: true
linters:
  default: standard
  enable: [bodyclose, copyloopvar, depguard, errorlint, misspell, nolintlint, revive, unconvert, usestdlibvars]
  settings:
    depguard:
      rules:
        clients:
          files: ["**/client/*.go", "**/engine/*.go", "**/plan/*.go", "!$test"]
          deny:
            - {pkg: go.etcd.io, desc: users of the client must not link etcd}
            - {pkg: github.com/labstack, desc: users of the client must not link echo}
    misspell:
      ignore-rules: [licence]
  exclusions:
    presets: [std-error-handling]
    rules:
      - {path: _test\.go, linters: [bodyclose]}
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
formatters:
  enable: [gofmt]
