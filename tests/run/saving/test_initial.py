"""A run that starts from another's checkpoint does not depend on that run's retention."""

import errno
import shutil
from pathlib import Path

import pytest

from outlast.launch.slurm.submitting import freeze_submission
from outlast.run import requests
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.model.weights import EMBEDDING, Region
from outlast.run.pretrained.resolving import resolve_settings
from outlast.run.runtime.mounts import mounts
from outlast.run.saving.initial import fetch_source
from outlast.run.saving.store import CheckpointStore
from outlast.train.convert.sources import open_weights
from support.in_process import in_process
from support.pretrained import leave_checkpoint, prepare, read, write, write_source
from support.scripted_run import ScriptedRun

STORED = Path(__file__).parents[2] / "stored"


class Run(ScriptedRun):
    """It keeps one checkpoint, in which every weight equals the step."""

    def __init__(self, folder, *overrides):
        self.settings = settings_of(folder, *overrides)
        super().__init__(self.settings)
        self.directory = RunDirectory(self.root)
        self.store = CheckpointStore(self.settings, self.journal, starts_jobs=False)
        self.launch()

    def advance(self, step):
        leave_checkpoint(self.train(step).directory, self.settings.model, step)
        self.write(*self.store.commit(1, step, 0))
        return self.prune()

    def check(self):
        return self.write(ev.Checked(1, self.head, "interval", "passed", 0, []))

    def prune(self):
        self.store.prune(self.head)
        return self

    def path(self, step):
        return self.directory.checkpoints.path(step)


def settings_of(folder, *overrides):
    return resolve_settings("toy", [f"run.dir={folder}", "checkpoint.keep=1", *overrides])


def first_weight(settings):
    return open_weights(settings).read(Region(EMBEDDING, 0, 0, 1, 1)).item()


@pytest.fixture
def data(tmp_path):
    source = write_source(tmp_path / "hf", max_position_embeddings=8)
    tokenizer = source / "tokenizer_config.json"
    write(tokenizer, read(tokenizer) | {"model_max_length": 8})
    return f"data.paths=[{prepare(tmp_path / 'text', ['Some words. ' * 40] * 200, source)}]"


@pytest.fixture
def theirs(tmp_path, data):
    """A live run with a tokenizer, whose next checkpoint pushes out that of step 3."""
    run = Run(tmp_path / "theirs", f"model.init_from={tmp_path}/hf", data).advance(3).check()
    yield run
    run.end()


@pytest.fixture
def given(tmp_path, theirs, data):
    return tmp_path / "ours", f"model.init_from={theirs.path(3)}", data


@pytest.mark.parametrize("can_link", [True, False])
def test_a_queued_run_starts_though_its_source_was_pruned(theirs, given, can_link, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    before = sorted(theirs.root.rglob("*"))
    settings = settings_of(*given, "slurm.architecture=x86_64")  # so that Slurm is not asked
    with monkeypatch.context() as patch:
        if not can_link:
            patch.setattr(Path, "hardlink_to", refuse)
        submission = freeze_submission(settings, ())
    assert sorted(theirs.root.rglob("*")) == before, "the source gets no pin"
    shard = "rank-00000.safetensors"
    assert (given[0] / "initial_checkpoint" / shard).samefile(theirs.path(3) / shard) == can_link
    assert not any(str(theirs.root) in mount for mount in mounts(settings, ()))
    assert theirs.advance(4).check().prune().directory.checkpoints.steps() == [4]

    for again in (submission.read_settings(), settings_of(*given)):  # its job, or a new submission
        assert again.model == settings.model
        ScriptedRun(again).end("stopped")
        assert first_weight(again) == 3
    with pytest.raises(UserError, match=r"model\.rope_theta=7.0: .* has"):
        settings_of(*given, "model.rope_theta=7")


def test_the_copy_stays_exactly_as_long_as_something_leads_back_to_step_0(theirs, given):
    ours, copy = Run(*given), given[0] / "initial_checkpoint"
    shutil.rmtree(theirs.path(3))
    assert ours.check().advance(5).advance(6) and copy.exists(), "a rollback would go to step 0"
    asked = requests.leave(ours.directory, requests.Rewind(0))
    assert ours.check().prune() and first_weight(ours.settings) == 3
    requests.remove(ours.directory, asked)
    ours.prune().end("stopped")
    assert not list(ours.root.glob("*initial_checkpoint*"))

    ScriptedRun(settings_of(*given)).end("stopped")
    said = in_process("rewind", ours.root, "--to", 0, status=2)
    assert f"{given[1]}, and there is no such folder any more" in said
    assert ours.directory.checkpoints.steps() == [6]


def test_a_rewind_to_step_0_takes_the_copy_again(theirs, given):
    ours = Run(*given).advance(5).check().prune().end("stopped")
    assert not (ours.root / "initial_checkpoint").exists()
    in_process("rewind", ours.root, "--to", 0)
    shutil.rmtree(theirs.path(3))
    assert first_weight(ours.settings) == 3


def test_another_source_or_a_killed_copy_leaves_nothing_behind(theirs, given, data):
    (given[0] / ".initial_checkpoint.0123abcd.partial").mkdir(parents=True)
    fetch_source(settings_of(*given))
    theirs.advance(4)
    fetch_source(later := settings_of(given[0], f"model.init_from={theirs.path(4)}", data))
    assert first_weight(later) == 4
    assert [path.name for path in given[0].glob("*initial_checkpoint*")] == ["initial_checkpoint"]
    fetch_source(itself := settings_of(given[0], f"model.init_from={given[0]}/initial_checkpoint"))
    assert first_weight(itself) == 4
    fetch_source(settings_of(given[0]))
    assert not list(given[0].glob("*initial_checkpoint*"))


def test_a_copy_is_refused_once_a_rollback_has_set_its_original_aside(theirs, given):
    fetch_source(settings := settings_of(*given))
    theirs.directory.checkpoints.set_aside_after(0, "attempt-1", "a device erred")
    with pytest.raises(UserError, match="may have spoiled"):
        fetch_source(settings)


def test_a_version_1_checkpoint_is_kept_too(tmp_path):
    stored = shutil.copytree(STORED / "version-1", tmp_path / "stored")
    given = tmp_path / "ours", f"model.init_from={stored}/run/checkpoints/step-000000012"
    weight = first_weight(settings := settings_of(*given))
    fetch_source(settings)
    shutil.rmtree(stored)
    fetch_source(again := settings_of(*given))
    assert (again.model, first_weight(again)) == (settings.model, weight)


@pytest.mark.parametrize("first_source", ["model.init_from={}/hf", "data.tokenizer={}/hf"])
def test_an_export_states_the_longest_length_of_the_runs_that_it_continues(
    tmp_path, data, first_source
):
    start = first_source.format(tmp_path)
    for number, (trained, stated) in enumerate([(64, 64), (16, 64), (32, 64), (128, 128)]):
        length = f"train.seq_len={trained}"
        run = Run(tmp_path / f"run-{number}", start, data, length, "model.vocab=264")
        run.advance(1).end("stopped")
        copy = shutil.copytree(run.path(1), tmp_path / f"copy-{number}")
        shutil.rmtree(run.root)
        in_process("export", copy, "--output", output := tmp_path / f"export-{number}")
        assert read(output / "config.json")["max_position_embeddings"] == stated
        assert read(output / "tokenizer_config.json")["model_max_length"] == stated
        assert not list(output.glob("outlast*"))
        start = f"model.init_from={copy}"
