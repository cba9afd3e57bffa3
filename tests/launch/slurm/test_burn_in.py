"""Which of a burn-in's failures count against their nodes."""

import pytest

from outlast.launch.slurm.burn_in import NodeBurnIn, at_fault
from support.cluster_model import PORT_DOWN, XID


@pytest.mark.parametrize(
    ("finding", "failing", "blamed"),
    [(XID, 3, 3), (XID, 30, 0), (PORT_DOWN, 1, 1), (PORT_DOWN, 3, 0)],
)
def test_a_burn_in_blames_a_few_bad_gpus_but_not_the_nodes_of_a_switch(finding, failing, blamed):
    outcomes = {f"n{n}": NodeBurnIn([finding] if n < failing else []) for n in range(128)}
    assert len(at_fault(outcomes)) == blamed
