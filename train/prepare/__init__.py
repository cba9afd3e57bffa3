"""Turns text files into a shard in Megatron's format. Nothing here imports torch."""
