import os
import signal

import pytest

from outlast.run.journal import events as ev


@pytest.mark.slow
def test_a_lost_node_comes_back_as_a_spare_only_once_it_passes_its_checks(run, script, tmp_path):
    check, broken, asked = tmp_path / "check", tmp_path / "broken", tmp_path / "asked"
    check.write_text(f"#!/bin/sh\ntest ! -e {broken} || {{ echo >>{asked}; exit 1; }}\n")
    check.chmod(0o755)
    overrides = ["cluster.spares=1", "recovery.standby=false", "recovery.revive_seconds=0.1"]
    run.start("toy", *overrides, f"health.script={check}", script=script.command).until_step()
    broken.touch()
    log = run.directory.node_log("node1")
    log.unlink()
    log.mkdir()  # it cannot be opened, as on a full disk
    os.kill(run.agent_pid("node1"), signal.SIGKILL)
    run.until(lambda: "no new agent could be started" in run.output)
    log.rmdir()
    run.until(lambda: asked.exists() and len(asked.read_text()) >= 2)
    assert run.events(ev.NodeReadmitted) == []

    broken.unlink()
    run.until(lambda: run.events(ev.NodeReadmitted))
    os.kill(run.agent_pid("node0"), signal.SIGKILL)
    assert list(run.until_attempt(2).pids) == ["node1"]
    run.process.terminate()
    run.finish()
