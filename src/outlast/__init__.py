"""Fault-tolerant pre-training on Megatron-Core. The public Python API is `outlast.run.api`."""
