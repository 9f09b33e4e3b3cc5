"""The datasets that the engine reads: stored ones, and views, mixes and packs of them."""
