"""Running loops: who makes their batches, how they end, and `Loader` and `prefetch` on top."""
