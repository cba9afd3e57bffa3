"""Fault-tolerant pre-training on Megatron-Core.

The public Python API is `outlast.run.api` for a script, `outlast.train.adapters` for another
trainer, `outlast.train.api` for a callback, and `outlast.run.families` for a model.
"""
