import os

import psutil

from outlast.launch.slurm.steps import JobStep
from support.runs import wait_for


def test_ending_a_step_ends_the_helper_that_srun_forks(tmp_path):
    srun, log = tmp_path / "srun", tmp_path / "log"
    srun.write_text("#!/bin/sh\nsleep 900 & echo $!; wait\n")
    srun.chmod(0o755)
    step = JobStep("1", ["n1"], [], {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, log)
    helper = psutil.Process(int(wait_for(log.read_text)))
    step.end()

    def is_gone():
        try:
            return helper.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(is_gone)
