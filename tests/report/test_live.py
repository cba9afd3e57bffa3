"""A fault in the reporting code costs one warning, and neither the run nor its exit status."""

import pytest

from outlast.report import live
from outlast.report.ledger import Ledger
from outlast.run.progress import ProgressPrinter
from support.in_process import outlast
from support.journals import running


def fail(*_):
    raise ZeroDivisionError("a bug")


@pytest.mark.parametrize(
    ("owner", "name", "shown", "hidden"),
    [
        (Ledger, "_step", "grad norm", "MTTF"),
        (live, "read_ledger", "grad norm", "MTTF"),
        (live, "summary_text", "grad norm", "MTTF"),
        (ProgressPrinter, "_step", "MTTF", "grad norm"),
    ],
)
def test_the_run_finishes(owner, name, shown, hidden, tmp_path, monkeypatch):
    def supervise(settings, script, scheduler, observe):
        for event in (events := running().train(5).end().events):
            observe(event)
        return events[-1]

    monkeypatch.setattr("outlast.launch.supervisor.main.supervise", supervise)
    monkeypatch.setattr(owner, name, fail)
    done = outlast("run", "toy", f"run.dir={tmp_path}/run", "wandb.mode=disabled")
    (warning,) = done.stderr.splitlines()
    assert "warning" in warning and "a bug" in warning
    assert "finished" in done.stdout and shown in done.stdout and hidden not in done.stdout
