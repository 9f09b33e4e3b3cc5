"""Makes the batches of a `Loader` that reads streams: threads or workers compute runs, and one thread joins rows."""
