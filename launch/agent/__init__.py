"""The agent: one process per node, which runs the node's ranks and holds their snapshots.

`agent` answers the supervisor. `manager` takes the ranks through each attempt, as a `WorkerGroup`
from `workers`, whose torchrun comes from `processes`. `snapshots` replicates and writes what the
ranks stage, and `diagnostics` looks at the node and at ranks that have stalled or died.
"""
