package redisstore

import (
	_ "embed"

	"github.com/redis/go-redis/v9"
)

var (
	//go:embed prelude.lua
	preludeSource string

	//go:embed window.lua
	windowSource string

	//go:embed quota.lua
	quotaSource string

	windowScript = redis.NewScript(preludeSource + windowSource)
	quotaScript  = redis.NewScript(preludeSource + quotaSource)
)
