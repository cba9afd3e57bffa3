"""Follows the journal into Weights & Biases and Prometheus, in processes of their own."""

from .supervised import publishing

__all__ = ["publishing"]
