"""What samples look like, and how they lie in columns."""
