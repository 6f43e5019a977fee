// Package clients tests retryquota with other projects' clients and database drivers, and runs the
// recipes of docs/recipes.md. Its module is outside the workspace, so that go test work need not
// download them:
//
//	GOWORK=off go test -tags libsqlite3 .
//
// The tag links the system's SQLite, and saves compiling it.
package clients
