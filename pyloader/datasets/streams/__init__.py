"""Streams: shards that cannot be indexed, read in lanes. docs/format.md specifies what a lane gives."""
