package ratelimit

import (
	"context"

	"github.com/retryquota/retryquota/internal/token"
)

// None is a quota that never refuses. It allows retry storms.
const None unlimited = 0

type unlimited uint8

// GetToken grants any cost.
func (unlimited) GetToken(context.Context, uint) (func() error, error) { return token.Free, nil }

// AddTokens does nothing.
func (unlimited) AddTokens(uint) error { return nil }
