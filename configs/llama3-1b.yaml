# 1.07B on one H100, for 21B tokens, with a tokenizer that needs no login.
#
#   outlast prepare FILE... --tokenizer HuggingFaceTB/SmolLM2-135M --output data/smollm2/corpus
extends: llama3-8b
model:
  layers: 16
  hidden: 2048
  ffn: 8192
  vocab: 49152
  tied_embeddings: true
  init_std: 0.02
data:
  paths: [data/smollm2/corpus]
  tokenizer: HuggingFaceTB/SmolLM2-135M
  validation_fraction: 0.01
  validate_every_steps: 500
  validation_sequences: 128
train:
  steps: 40000
  seq_len: 4096
  global_batch: 128  # 0.52M tokens
  micro_batch: 4
optimizer:
  lr: 6e-4
  warmup_steps: 1000
parallel:
  tensor: 1
cluster:
  ranks_per_node: 1
