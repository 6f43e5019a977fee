// Package model checks the limiters against slow, obvious models, on seeded random input.
package model
