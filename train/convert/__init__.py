"""Weights in and out: Hugging Face's folders, Megatron's torch_dist, and sampling from a run."""
