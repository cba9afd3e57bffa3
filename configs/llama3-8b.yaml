# Llama 3 8B's shape on one node of 8 H100s, for 160B tokens. The data is llama3-30b's:
#
#   outlast prepare FILE... --tokenizer meta-llama/Meta-Llama-3-8B --output data/llama3/corpus
extends: llama3-30b
model:
  layers: 32
  hidden: 4096
  ffn: 14336
  heads: 32
data:
  validation_sequences: 256
train:
  steps: 76300
  global_batch: 256  # 2.1M tokens
  kernels: auto
optimizer:
  lr: 3e-4
parallel:
  tensor: 2
  pipeline: 1
  virtual_stages: 1
cluster:
  nodes: 1
  spares: 0
  min_nodes: null
checkpoint:
  keep_every_steps: 10000
