# A fire drill for a real cluster: a sixth of the 30B on two nodes and a spare, through a kill, a
# hang and a lost node. It downloads nothing. docs/first-cluster.md explains its result.
#
#   outlast submit gpu-drill slurm.account=ACCOUNT
extends: llama3-30b
model:
  layers: 10  # one for each of the 30B's pipeline chunks, so the schedule is the same
  vocab: 21376  # a sixth too, or the output layer would unbalance the stages
data:
  paths: [sample]
  tokenizer: bytes
  validate_every_steps: 0
train:
  steps: 400
  global_batch: 16  # 8 micro-batches for each replica, as in the 30B
cluster:
  nodes: 2
  spares: 1
  min_nodes: null
slurm:
  time: "00:30:00"
checkpoint:
  every_steps: 400  # only the last step, which every run saves
  keep: 1
  keep_every_steps: 0
  memory_every_steps: 100
# Each comes at least five steps after a snapshot, so that the recovery does those steps again.
faults:
  - {kind: kill, step: 106, rank: 13}
  - {kind: hang, step: 206, rank: 2}  # on the other node: a second strike would use up the spare
  - {kind: kill_node, step: 380, node: node1}  # late, so that the buddy has step 300
