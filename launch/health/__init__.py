"""Is this node fit to train? Sampling does the I/O, and judging is pure."""
