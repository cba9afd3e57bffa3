"""Which of Slurm's reasons for waiting let a run give up its nodes for a full-size job."""

import pytest

from outlast.launch.slurm.full_size import may_gain_by_leaving, waits_for_our_share
from outlast.launch.slurm.queue import JobRecord


def running(nodes):
    return JobRecord({"State": "RUNNING", "NodeList": nodes, "Reason": "None"})


def waiting(reason):
    return JobRecord({"State": "PENDING", "NodeList": "", "Reason": reason})


@pytest.mark.parametrize(
    ("spare_jobs", "gains"),
    [
        ([], True),
        ([waiting("Resources")], False),
        ([waiting("Priority")], False),
        ([waiting("None")], False),
        ([waiting("QOSMaxJobsPerUserLimit")], True),
        ([waiting("QOSMinNode")], True),
        ([waiting("AssocGrpNodeLimit")], False),
        ([running("n4"), waiting("AssocGrpNodeLimit")], True),
    ],
)
def test_a_run_keeps_its_nodes_unless_a_new_job_escapes_what_holds_its_spare_jobs(
    spare_jobs, gains
):
    assert may_gain_by_leaving(running("n[1-3]"), spare_jobs, full=4) == gains


def test_a_limit_on_each_jobs_size_is_not_lifted_by_leaving():
    assert waits_for_our_share("QOSMaxNodePerUserLimit")
    assert not waits_for_our_share("QOSMaxNodePerJobLimit")
    assert not waits_for_our_share("QOSMaxGRESPerJob")
