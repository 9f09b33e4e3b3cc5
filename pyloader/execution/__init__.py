"""Makes a loop's batches on native threads, Python threads or worker processes, and hands them over."""
