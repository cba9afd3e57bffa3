# A tiny Llama on the packaged text: one rank, on a GPU or the CPU, with no network.
model:
  layers: 4
  hidden: 64
  ffn: 192
  heads: 4
  kv_heads: 2
  vocab: 264  # 256 bytes and the end-of-text token, rounded up so that it can be split
data:
  paths: [sample]
  tokenizer: bytes
train:
  steps: 200
  seq_len: 64
  global_batch: 16
  micro_batch: 4
  precision: fp32  # many CPUs emulate bf16, slowly
optimizer:
  lr: 3e-3
  warmup_steps: 10
  schedule_steps: 200  # so that train.steps only says where to stop, and a run can be extended
checkpoint:
  every_steps: 50
