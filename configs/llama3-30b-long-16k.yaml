# The second of the 30B's long-context stages, for `outlast fork --recipe`.
extends: llama3-30b-long-8k
train:
  tokens: 10B
  seq_len: 16384
  global_batch: 512  # 8.4M tokens
data:
  validation_sequences: 512
parallel:
  context: 2
