"""`Loader`, `DataLoader` and `prefetch`."""
