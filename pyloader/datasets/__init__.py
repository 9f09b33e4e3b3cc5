"""The datasets that the engine reads: stored ones, and mixes and packs of them."""
