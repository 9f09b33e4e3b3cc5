"""Writes whole datasets: from a function over inputs, from another dataset, or from another format."""
