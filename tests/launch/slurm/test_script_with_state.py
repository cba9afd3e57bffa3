import re
import shutil

import pytest

from outlast.run.journal import events as ev
from support.cluster import ClusterRun, start_cluster
from support.runs import OUTLAST, SCRIPTS


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_script_with_state_loses_no_step_to_its_time_limit_or_to_slurms_sigterm():
    # Slurm lets a job overrun, so that a slow machine has time to save.
    with start_cluster(nodes=2, conf="OverTimeLimit=UNLIMITED") as cluster:
        run, settings = ClusterRun(cluster), cluster.work / "cluster.yaml"
        settings.write_text(
            f"run: {{dir: {run.path}}}\nwandb: {{mode: disabled}}\n"
            "slurm: {time: '2:00:00', poll_seconds: 1}\n"
            "checkpoint: {memory_every_steps: 0}\nrecovery: {standby: false}\n"
            "watchdog: {hang_seconds: 300}\n"
        )
        script = shutil.copy(SCRIPTS / "steered.py", cluster.work), cluster.work
        submitted = cluster.login(OUTLAST, "submit", settings, "--", *script)
        first, _ = run.until_training()
        assert re.match(r"Submitted job (\d+)", submitted)[1] == first

        cluster.login("scontrol", "update", f"JobId={first}", "TimeLimit=1")
        second, _ = run.until_training()
        assert run.story() == [("time_limit", "requeue")]
        cluster.login("scancel", second)
        cluster.until_empty()

        made = [each.step for each in run.events(ev.Step)]
        assert made == list(range(1, len(made) + 1))
        resumed = run.events(ev.Restored)[-1].step
        assert run.directory.checkpoints.steps() == [resumed, made[-1]]
        assert run.status()["state"] == "stopped"
        log = (run.path / f"jobs/{second}.log").read_text()
        assert f"rank 0: going on after step {resumed}\n" in log
