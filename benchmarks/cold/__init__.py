"""Data that is not in memory: the disk's speed, memory, a slow store, and how well sorted data mixes."""
