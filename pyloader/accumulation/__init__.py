"""Gradient accumulation: from a batch to pieces, and from pieces to the whole batch's gradient."""
