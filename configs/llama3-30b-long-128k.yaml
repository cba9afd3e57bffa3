# The last of the 30B's long-context stages, for `outlast fork --recipe`.
extends: llama3-30b-long-96k
train:
  tokens: 30B
  seq_len: 131072
  global_batch: 64  # 8.4M tokens
data:
  validation_sequences: 64
parallel:
  context: 16
