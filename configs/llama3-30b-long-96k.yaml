# The fifth of the 30B's long-context stages, for `outlast fork --recipe`.
extends: llama3-30b
model:
  rope_scaling: {factor: 8, low_freq_factor: 1, high_freq_factor: 4, original_seq_len: 8192}
train:
  tokens: 20B
  seq_len: 98304
  global_batch: 80  # 7.9M tokens
  mask_documents: true
data:
  validate_every_steps: 200
  validation_sequences: 80
parallel:
  context: 16
