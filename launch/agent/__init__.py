"""One agent per node. It runs the ranks, and owns the memory that holds their snapshots."""
