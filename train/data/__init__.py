"""The samples that a rank trains on, read through Megatron's datasets."""
