"""Follows the journal into Weights & Biases and Prometheus.

A publisher never runs in the supervisor or the watcher, since a client may block or crash:

- `launcher` starts one as a child process, whose entry point is `__main__`. `supervised` keeps the
  supervisor's publishers running with it, and `outlast watch` starts its uploads with it.
- `outlast publish` is a process of its own already, and calls `to_wandb` directly.
- `gauges`, `curves` and `history` turn events into figures, with no I/O.
"""

from .supervised import publishing

__all__ = ["publishing"]
