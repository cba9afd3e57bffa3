"""What a script gains with its state, beyond recovery: one run goes through all of it."""

import pytest

from outlast.run.checkpoint.stored import CheckpointReader
from outlast.run.journal import events as ev
from outlast.train.checkpoint.capture import read_tensor
from support.disturbed import ScriptRun
from support.runs import SCRIPTS, outlast


@pytest.mark.slow
def test_a_save_a_nan_a_straggler_a_rewind_and_an_end_between_snapshots(tmp_path):
    def after_incident(count):
        incident = run.until(lambda: run.events(ev.Incident)[count - 1 :])[0]
        run.until_step(attempt=count + 1)
        return incident, run.events(ev.Restored)[count]

    script = [SCRIPTS / "steered.py", tmp_path]
    with ScriptRun(tmp_path / "run", script, "watchdog.straggler_seconds=1") as run:
        run.go().until_step(3)
        outlast("save", run.path)
        (saved,) = run.directory.checkpoints.steps()

        (tmp_path / "nan").touch()
        incident, restored = after_incident(1)
        assert (incident.cause, incident.action, restored.source) == (
            "numerics",
            "replay",
            "memory",
        )
        assert "NaN in the weights" in incident.evidence[0] and restored.step < incident.step

        (tmp_path / "slow-node1").touch()
        incident, restored = after_incident(2)
        assert (incident.cause, incident.nodes, incident.planned) == ("straggler", ["node1"], True)
        assert restored.step == incident.step - 1

        for refused in (["change", "optimizer.lr=1"], ["rewind", f"--to={saved}", "--skip=99-99"]):
            assert (
                "supervises a script"
                in outlast(refused[0], run.path, *refused[1:], status=2).stderr
            )
        outlast("rewind", run.path, "--to", saved)
        assert after_incident(3)[1].step == saved

        outlast("change", run.path, "checkpoint.memory_every_steps=0")
        run.until(lambda: not any(each.snapshot for each in run.events(ev.Step)[-30:]))
        (tmp_path / "finish").touch()
        run.finish()

    last = run.events(ev.Step)[-1].step
    assert run.losses() == [-2048.0 * step for step in range(last)]
    checkpoint = run.directory.checkpoints.open(last)
    weight = read_tensor(CheckpointReader(checkpoint, checkpoint.verify()), "model/weight")
    assert weight.unique().tolist() == [last]
    assert run.status()["state"] == "finished"
