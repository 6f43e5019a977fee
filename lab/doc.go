// Package lab is the root of a module that nothing imports. It holds what needs heavy
// dependencies or several modules at once: benchmarks beside other libraries, tests with real
// clients and servers, property tests, the storm simulator and the soak test.
package lab
