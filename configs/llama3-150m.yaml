# 151M on one 8 GB card that has bf16 (Ampere or later), for 3.1B tokens. The data is llama3-1b's:
#
#   outlast prepare FILE... --tokenizer HuggingFaceTB/SmolLM2-135M --output data/smollm2/corpus
extends: llama3-1b
model:
  layers: 18
  hidden: 768
  ffn: 2048
  heads: 12
  kv_heads: 4
train:
  steps: 12000
  seq_len: 2048
  global_batch: 128  # 0.26M tokens
  micro_batch: 2
optimizer:
  lr: 1e-3
  warmup_steps: 500
checkpoint:
  keep_every_steps: 4000
