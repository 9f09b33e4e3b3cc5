"""Writing whole datasets: from a function over inputs, or from another dataset."""
