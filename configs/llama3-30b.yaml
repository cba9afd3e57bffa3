# A Llama-3-style 30.64B on 128 nodes of 8 H100s, for 2T tokens. The layout is unmeasured:
# docs/benchmarks.md gives the reason for each choice. The tokenizer needs `hf auth login`.
#
#   outlast prepare FILE... --tokenizer meta-llama/Meta-Llama-3-8B --output data/llama3/corpus
model:
  layers: 60
  hidden: 6144
  ffn: 21504
  heads: 48
  kv_heads: 8
  vocab: 128256
  init_std: 0.01
data:
  paths: [data/llama3/corpus]
  tokenizer: meta-llama/Meta-Llama-3-8B
  validation_fraction: 0.001
  validate_every_steps: 1000
  validation_sequences: 1024  # one global batch: fewer would take as long
train:
  steps: 238419
  seq_len: 8192
  global_batch: 1024  # 8.4M tokens
  micro_batch: 1
  precision: bf16
  device: cuda
  kernels: transformer_engine  # named, so that a broken install stops the run instead of slowing it
optimizer:
  lr: 2e-4
  warmup_steps: 2000
parallel:
  tensor: 4
  pipeline: 2
  virtual_stages: 5
cluster:
  nodes: 128
  spares: 1  # a used one is replaced; docs/benchmarks.md weighs more
  min_nodes: 120
  ranks_per_node: 8
checkpoint:
  keep_every_steps: 20000
