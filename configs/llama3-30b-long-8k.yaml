# The first of the 30B's six long-context stages. Each is a fork of the one before:
#
#   outlast fork runs/llama3-30b --at 238419 --output runs/30b-8k --recipe llama3-30b-long-8k
#
# Llama 3 405B went from 8K to 128K in six stages and about 800B tokens, 5% of its training. These
# take 100B, the same share. Its report gives no stage's length or tokens, so those are ours.
# This stage lets the model adapt to Llama 3.1's RoPE and to masking, before the length grows.
extends: llama3-30b
model:
  rope_scaling: {factor: 8, low_freq_factor: 1, high_freq_factor: 4, original_seq_len: 8192}
train:
  tokens: 5B
  seq_len: 8192
  global_batch: 1024
  mask_documents: true
data:
  validate_every_steps: 200
