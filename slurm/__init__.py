"""Batch scripts and the container definition."""
