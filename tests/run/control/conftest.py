import pytest

from outlast.run.directory import RunDirectory
from support.scripted_run import ScriptedRun, settings_for
from support.snapshots import snapshot_bytes


@pytest.fixture
def scripted(tmp_path):
    """At step 35 of 200, with checkpoints of steps 10, 20 and 30, and still running."""
    run = ScriptedRun(settings_for(tmp_path / "run")).launch()
    run.directory = RunDirectory(run.root)
    for step in (10, 20, 30):
        run.directory.checkpoints.write_shard(1, step, 0, snapshot_bytes(step))
        run.directory.checkpoints.commit(1, step)
        run.train(step).save()
    return run.train(35)


@pytest.fixture
def stopped(scripted):
    return scripted.end("stopped").directory
