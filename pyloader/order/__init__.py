"""Which rank sees which sample, and when."""
