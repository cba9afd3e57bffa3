# A fire drill: the toy on two simulated nodes and a spare, through three real faults.
extends: toy
train:
  steps: 160
optimizer:
  schedule_steps: 160
cluster:
  nodes: 2
  spares: 1
checkpoint:
  every_steps: 40
  memory_every_steps: 1
watchdog:
  hang_seconds: 5
faults:
  - {kind: kill, step: 50, rank: 1}
  - {kind: hang, step: 90, rank: 0}
  - {kind: kill_node, step: 130, node: node1}
