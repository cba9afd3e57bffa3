import json
import shutil
from pathlib import Path

import pytest

from outlast.run.pretrained.resolving import resolve_settings
from outlast.run.saving.locating import open_checkpoint
from support.in_process import outlast

RELEASES = sorted(Path(__file__).parent.glob("version-*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def asked(*arguments):
    done = outlast(*arguments, "--json")
    assert done.stderr == "", "no line of the journal may be skipped"
    return json.loads(done.stdout)


def test_it_opens_whole(stored):
    status, report = asked("status", stored / "run"), asked("report", stored / "run")
    assert (status["state"], status["step"]) == ("stopped", 12)
    assert (report["steps"], report["tokens"]) == (12, 832)
    assert [incident["cause"] for incident in report["incidents"]] == ["crash"]
    assert (len(report["rewinds"]), len(report["changes"])) == (1, 2)
    (checkpoint,) = asked("checkpoints", stored / "run")
    assert (checkpoint["step"], checkpoint["valid"]) == (12, True)
    assert asked("nodes", "--history", stored / "history")["exclude"] == ["gpu-017"]


@pytest.mark.slow
def test_it_resumes_to_the_same_losses(stored, run):
    moved = [f"data.paths=[{stored}/data/text]", f"cluster.history={stored}/history"]
    run.start(run.directory.settings, *moved, "cluster.nodes=1", "faults=[]", "train.device=cpu")
    expected = json.loads((stored / "expected.json").read_text())
    assert run.finish().losses() == pytest.approx(expected["losses"], abs=1e-4)
    assert run.steps()[-1].get("metrics", {}) == pytest.approx(
        expected.get("metrics", {}), abs=1e-3
    )


@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)
def test_its_checkpoint_stands_alone(release, tmp_path):
    copy = shutil.copytree(release / "run/checkpoints/step-000000012", tmp_path / "copy")
    with open_checkpoint(copy) as opened:
        assert (opened.settings.model.hidden, opened.settings.train.global_batch) == (8, 6)
        assert opened.schedule.tokens(opened.step) == 832
    assert resolve_settings("toy", [f"model.init_from={copy}"]).model.hidden == 8
