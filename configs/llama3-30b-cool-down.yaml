# The 30B's last stage, for `outlast fork --recipe`. As in Llama 3, the learning rate falls in a
# line to zero, and the final model is the mean of this stage's checkpoints: give their
# steps to `outlast export --average`. Add data.paths to favour your best sources.
# Llama 3 reports 40M tokens, which would be five steps, too few to average over.
extends: llama3-30b-long-128k
train:
  tokens: 2B
optimizer:
  final_lr_fraction: 0
checkpoint:
  keep_every_steps: 40
