version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - errorlint
    - gocritic
    - intrange
    - misspell
    - nilnesserr
    - nolintlint
    - revive
    - unconvert
    - unparam
    - usetesting
  settings:
    errcheck:
      # Nothing can be done about an error from these. A Quota logs its own.
      exclude-functions:
        - (io.Closer).Close
        - (io.ReadCloser).Close
        - (net.Conn).Close
        - (*github.com/bradfitz/gomemcache/memcache.Client).Close
        - (*github.com/redis/go-redis/v9.Client).Close
        - (*github.com/retryquota/retryquota/stores/redisstore.Quota).Close
        - (*google.golang.org/grpc.ClientConn).Close
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: context-as-argument
          arguments:
            - allowTypesBefore: "*testing.T"
        - name: error-naming
        - name: error-strings
        - name: exported
        - name: indent-error-flow
        - name: package-comments
        - name: receiver-naming
        - name: unused-parameter
        - name: var-naming
  exclusions:
    rules:
      # These walk an error's tree themselves, one node at a time.
      - path: internal/classify/|internal/redact/
        linters: [errorlint]
      # The benchmarks' stub responses have no body.
      - path: bench_test\.go|lab/peers/http_test\.go
        linters: [bodyclose]

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes:
        - github.com/retryquota/retryquota

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
