module github.com/retryquota/retryquota/stores

go 1.26.0

require (
	github.com/alicebob/miniredis/v2 v2.41.0
	github.com/bradfitz/gomemcache v0.0.0-20260422231931-4d751bb6e37c
	github.com/redis/go-redis/v9 v9.24.1
	github.com/retryquota/retryquota v0.0.0-20270102173835-8377ac4c2e3e
)

require (
	github.com/aws/smithy-go v1.21.0 // indirect
	github.com/cespare/xxhash/v2 v2.3.0 // indirect
	github.com/yuin/gopher-lua v1.1.1 // indirect
	go.uber.org/atomic v1.12.0 // indirect
	golang.org/x/sys v0.50.0 // indirect
)
