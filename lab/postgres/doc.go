// Package postgres tests retryquota on a real PostgreSQL server, through pgx.
package postgres
