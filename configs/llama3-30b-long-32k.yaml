# The third of the 30B's long-context stages, for `outlast fork --recipe`.
extends: llama3-30b
model:
  rope_scaling: {factor: 8, low_freq_factor: 1, high_freq_factor: 4, original_seq_len: 8192}
train:
  tokens: 15B
  seq_len: 32768
  global_batch: 256  # 8.4M tokens
  mask_documents: true
data:
  validate_every_steps: 200
  validation_sequences: 256
parallel:
  context: 4
