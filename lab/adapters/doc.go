// Package adapters runs one table of scenarios through every way of using a retryer, and
// checks that all give the same attempts, error, events and balance, or say why not.
package adapters
