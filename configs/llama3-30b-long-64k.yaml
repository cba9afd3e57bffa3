# The fourth of the 30B's long-context stages, for `outlast fork --recipe`.
extends: llama3-30b-long-32k
train:
  tokens: 20B
  seq_len: 65536
  global_batch: 128  # 8.4M tokens
data:
  validation_sequences: 128
parallel:
  context: 8
