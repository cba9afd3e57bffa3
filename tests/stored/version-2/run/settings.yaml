version: 1
run:
  dir: /tmp/stored/run
  seed: 1
model:
  family: llama
  layers: 1
  hidden: 8
  ffn: 16
  heads: 2
  kv_heads: 1
  head_dim: null
  qk_norm: null
  vocab: 264
  tied_embeddings: false
  rope_theta: 500000.0
  rope_scaling: null
  norm_eps: 1.0e-05
  init_std: 0.02
  init_from: null
data:
  paths:
  - path:
    - /tmp/stored/data/text
    weight: null
    name: null
  tokenizer: bytes
  cache: null
  validation_fraction: 0.01
  validate_every_steps: 0
  validation_sequences: 32
train:
  steps: 12
  tokens: null
  seq_len: 16
  global_batch: 4
  batch_ramp: []
  micro_batch: 1
  precision: fp32
  gradient_precision: fp32
  device: auto
  kernels: auto
  deterministic: false
  recompute: none
  mask_documents: false
  z_loss: 0.0
  gc_every_steps: 100
  callbacks:
  - class_path: /tmp/stored/run/history.py:History
    args: {}
    enabled: true
optimizer:
  lr: 0.003
  final_lr_fraction: 0.1
  schedule: cosine
  schedule_steps: 200
  warmup_steps: 10
  decay_fraction: 0.1
  weight_decay: 0.1
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  clip: 1.0
parallel:
  tensor: 1
  pipeline: 1
  context: 1
  virtual_stages: 1
  sequence: true
  overlap_data: true
  overlap_tensor: true
  gather_fp8: false
  bucket_size: 128000000
cluster:
  nodes: 2
  spares: 0
  min_nodes: null
  ranks_per_node: 1
  history: /tmp/stored/history
  allow_sockets: false
slurm:
  enabled: true
  account: null
  partition: null
  qos: null
  time: null
  time_min: null
  exclusive: true
  mail: null
  options: []
  setup: []
  python: null
  architecture: null
  image: null
  runtime: auto
  mounts: []
  gpu: h100
  save_seconds: 300.0
  full_size_seconds: 120.0
  queue_ahead: false
  replenish: true
  poll_seconds: 60.0
checkpoint:
  every_steps: 4
  keep: 2
  keep_every_steps: 0
  keep_steps: []
  milestone_every_steps: 0
  milestone_command: []
  memory_every_steps: 1
  interface: null
watchdog:
  hang_seconds: auto
  startup_seconds: 1200.0
  node_seconds: 30.0
  storage_seconds: 3600.0
  straggler_ratio: 1.25
  straggler_seconds: 120.0
recovery:
  standby: false
  fork_ranks: true
  max_restarts: 5
  mttf_hours: null
  max_exclusions: null
  outage_seconds: 240.0
  revive_seconds: null
  drain_command: []
  notify_command: []
numerics:
  on_nan: stop
  spike_ratio: 1.25
  divergence_steps: 500
  matmul_every_steps: 100
  norms_every_steps: 0
health:
  poll_seconds: 10.0
  max_temperature: 88.0
  infiniband_ports: 0
  kernel_log: /dev/kmsg
  dcgm_level: 0
  script: null
  script_seconds: 60.0
  ignore: []
profile:
  steps: []
  ranks:
  - 0
wandb:
  mode: disabled
  project: null
  entity: null
  name: null
  id_suffix: null
  drain_seconds: 30.0
prometheus:
  port: null
  address: '127.0.0.1'
faults:
- kind: kill
  step: 3
  rank: 1
  node: null
  during: step
  seconds: 1.0
