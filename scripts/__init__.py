"""What `./run` runs, and what the tests and benchmarks share with it."""
