// Package migrate runs each row of the tables in docs/migrating.md beside the library that it comes from.
package migrate
