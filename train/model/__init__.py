"""Megatron-Core's GPTModel in Llama 3 form."""
