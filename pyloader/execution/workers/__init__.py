"""Worker processes, and the shared memory through which their batches come back."""
