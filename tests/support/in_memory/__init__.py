"""Runs the real supervisor on a virtual clock, against a cluster that exists only in memory.

The run's folder, journal, requests and checkpoints are real. All delays come from one seed, so an
ordering that fails can be run again.

- `clock`: the event loop, whose time jumps to the next timer.
- `agents`: agents that speak launch/protocol.py, and the ranks that they run.
- `scheduler`: the nodes of one supervisor's life, with or without a batch job.
- `spare_jobs`: the further nodes that such a job can get, and the `Site` that lends them.
- `world`: `World`, which tests use. It starts supervisors, and has a method for each mishap.
- `invariants`: what must hold in every ordering.

To test something new, give `World` a method that causes it, add that to the random schedule in
tests/launch/supervisor/test_orderings.py, and say in `invariants` what must follow from it.
"""

import pytest

pytest.register_assert_rewrite("support.in_memory.invariants")
