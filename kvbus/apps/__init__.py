"""Programs built on the public API: model workers, benchmarks and their child processes."""
