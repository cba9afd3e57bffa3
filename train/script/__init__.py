"""Holds the state of a user's own script: the torch side of `run.api.Tracker`.

Nothing here imports Megatron. `keeper` is the place to start.
"""
