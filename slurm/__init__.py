"""Batch scripts, the templates of those that Outlast writes, and the container definition."""
