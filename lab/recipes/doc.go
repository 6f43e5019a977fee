// Package recipes tests the HTTP recipes of docs/recipes.md, each under the fault that it is for.
// Those that need another project's client are in lab/clients.
package recipes
