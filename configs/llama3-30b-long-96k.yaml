# The fifth of the 30B's long-context stages, for `outlast fork --recipe`.
extends: llama3-30b-long-64k
train:
  tokens: 20B
  seq_len: 98304
  global_batch: 80  # 7.9M tokens
data:
  validation_sequences: 80
parallel:
  context: 16
