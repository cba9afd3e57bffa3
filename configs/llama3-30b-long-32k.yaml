# The third of the 30B's long-context stages, for `outlast fork --recipe`.
extends: llama3-30b-long-16k
train:
  tokens: 15B
  seq_len: 32768
  global_batch: 256  # 8.4M tokens
data:
  validation_sequences: 256
parallel:
  context: 4
