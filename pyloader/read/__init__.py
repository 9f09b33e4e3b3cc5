"""From chunks to samples and batches."""
