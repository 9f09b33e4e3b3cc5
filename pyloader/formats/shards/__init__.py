"""The shards of a stream, which are read from their start, a block of records at a time."""
