"""`torchrun -m outlast.train`, with no supervisor."""

import sys
from pathlib import Path

import pytest

from outlast.run.journal import events as ev
from support.runs import TINY, outlast

pytestmark = pytest.mark.slow


def test_it_saves_stops_and_is_resumed_under_supervision(run, tmp_path):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = [*TINY, "checkpoint.every_steps=3", "train.steps=100000"]
    job = ["-m", "outlast.train", "toy", f"run.dir={run.path}", *settings]
    run.spawn([*torchrun, *job], {"GLOO_SOCKET_IFNAME": "lo"})
    run.until(lambda: run.events(ev.Saved))
    assert "stopped at step" in outlast("stop", run.path).stdout
    run.finish()
    losses, stopped = run.losses(), run.directory.checkpoints.steps()[-1]
    assert len(losses) == stopped
    assert "grad norm" in run.output

    run.start("toy", *settings, f"train.steps={stopped + 2}", "recovery.standby=false").finish()
    assert [(each.source, each.step) for each in run.events(ev.Restored)][1] == ("disk", stopped)
    assert run.losses()[:stopped] == losses
