// Package peers benchmarks retryquota beside other libraries, on the same work.
// go run ./lab/cmd/ratios runs it and prints the ratios.
package peers
