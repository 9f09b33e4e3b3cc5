"""Stands in for the engine, which Python prefers to it once that is built."""

raise ImportError("it has not been built")
