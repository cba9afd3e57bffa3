# The 30B in the fastest layout by `outlast plan`, which fits only with gradients in bf16, as in
# NVIDIA's recipes. In one run.dir, either this or llama3-30b resumes the other.
extends: llama3-30b
train:
  gradient_precision: bf16
parallel:
  tensor: 2
  context: 2
  virtual_stages: 10
