"""What a rank does. The only package that imports torch or Megatron."""
