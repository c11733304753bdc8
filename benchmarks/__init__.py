"""Each figure is a ratio to a peer in the same run. See docs/development/benchmarks.md."""
