"""The ranks of `outlast eval`, which hold a checkpoint's weights and only run forward."""
