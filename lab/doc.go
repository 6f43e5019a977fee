// Package lab is the root of a module that nothing imports. It holds what needs heavy
// dependencies: benchmarks beside other libraries (peers), tests against the real AWS
// SDK (sdk), property tests (model), the storm simulator (storm) and the soak test (soak).
package lab
