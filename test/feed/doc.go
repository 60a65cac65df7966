// Package feed runs feed.Decide against a model of a registry, its engines and a router, and checks its invariants.
package feed
