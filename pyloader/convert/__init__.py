"""What `pyloader convert` reads: which format a source has, and which files belong to it."""
