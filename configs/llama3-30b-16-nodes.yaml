# The same model, data and batch on 16 nodes. In one run.dir, either recipe resumes the other.
extends: llama3-30b
cluster:
  nodes: 16
  spares: 1
  min_nodes: 14
