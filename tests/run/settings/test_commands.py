"""Settings that hold commands stay with the run's owner."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from outlast.launch.hooks import run_hook
from outlast.launch.slurm.submission import Submission, note_queued
from outlast.report.publish import publishing
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal.reading import read_events
from outlast.run.settings import load_settings
from outlast.run.settings.commands import COMMANDS
from outlast.run.settings.explain import all_fields
from support.in_process import outlast
from support.runs import OUTLAST
from support.scripted_run import ScriptedRun, settings_for
from support.snapshots import snapshot_bytes
from support.stored_settings import dump_settings

SECRET = "FAKE-TOKEN"
WITH_SECRETS = [
    f"slurm.setup=[export HF_TOKEN={SECRET}-1]",
    f"slurm.options=['--export=ALL,KEY={SECRET}-2']",
    f"recovery.notify_command=[curl, 'https://chat.invalid/{SECRET}-3']",
    f"recovery.drain_command=[drain, {SECRET}-4]",
    f"checkpoint.milestone_command=[evaluate, {SECRET}-5]",
    f"health.script=/opt/{SECRET}-6",
]


def exposed(root):
    """The files that hold a secret, and that others can read."""

    def open_to_others(path):
        inside = [each for each in (path, *path.parents) if root in each.parents]
        return all(each.stat().st_mode & 0o044 for each in inside)

    files = [path for path in root.rglob("*") if path.is_file() and open_to_others(path)]
    return [str(path.relative_to(root)) for path in files if SECRET.encode() in path.read_bytes()]


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def stopped(tmp_path):
    settings = settings_for(tmp_path / "run", *WITH_SECRETS)
    run, scripted = RunDirectory.of(settings), ScriptedRun(settings).launch()
    run.checkpoints.write_shard(1, 10, 0, snapshot_bytes(10))
    run.checkpoints.commit(1, 10)
    scripted.train(10).save().end("stopped")
    return run


def test_every_setting_that_is_named_a_command_is_private():
    keys = {key for key, _ in all_fields()}
    assert {key for key in keys if key.endswith(("command", "script"))} <= set(COMMANDS) <= keys
    assert {override.partition("=")[0] for override in WITH_SECRETS} == set(COMMANDS)


def test_only_the_owner_can_read_them_and_resumes_with_them(stopped, tmp_path):
    settings = stopped.read_settings()
    assert settings == settings_for(stopped.root, *WITH_SECRETS)
    Submission.next_of(stopped).freeze(settings, ["train.py", f"--token={SECRET}"])
    assert Submission.all_of(stopped)[0].read_settings() == settings
    changed = settings_for(stopped.root, f"slurm.setup=[export HF_TOKEN={SECRET}-new]")
    ScriptedRun(changed).end("stopped")
    outlast("fork", stopped.root, "--at", 10, "--output", tmp_path / "fork")
    assert RunDirectory(tmp_path / "fork").read_settings().slurm.setup == changed.slurm.setup
    outlast("report", stopped.root, "--html", tmp_path / "page.html")
    assert exposed(tmp_path) == []


@pytest.mark.slow
def test_wandb_gets_the_other_settings_and_no_arguments_of_a_script(tmp_path):
    chosen = ["wandb.mode=offline", "wandb.drain_seconds=120", "slurm.account=an-account"]
    settings = settings_for(tmp_path / "run", *WITH_SECRETS, *chosen)
    with publishing(settings) as observe:
        ScriptedRun(settings, observe, ["train.py", SECRET]).launch().train(2).end()
    (sent,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert b"an-account" in sent.read_bytes()
    assert exposed(tmp_path) == []


def test_a_teammate_follows_steers_and_forks_without_them(stopped, tmp_path):
    """Root is held to a file's mode once it has dropped these capabilities."""
    other = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)

    def teammate(*arguments):
        done = subprocess.run([*other, OUTLAST, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    queued = RunDirectory(tmp_path / "queued")
    Submission.next_of(queued).freeze(settings_for(queued.root, *WITH_SECRETS), [])
    note_queued(queued, "7")
    for path in tmp_path.rglob("*"):
        if path.is_file() and not path.stat().st_mode & 0o044:
            path.chmod(0)
    assert "when it next starts" in teammate("change", queued.root, "optimizer.lr=1e-5").stdout
    forked = teammate("fork", stopped.root, "--at", "10", "--output", tmp_path / "fork")
    assert "private to its owner, and are left out" in forked.stderr
    assert RunDirectory(tmp_path / "fork").read_settings() == settings_for(tmp_path / "fork")


def test_neither_a_refusal_nor_a_failed_command_repeats_them():
    with pytest.raises(UserError, match="notify_command: should be a list") as refused:
        load_settings("toy", [f"recovery.notify_command=curl {SECRET}"])
    command = ["sh", "-c", f"echo cannot reach 'https://chat.invalid/{SECRET}' >&2; exit 1"]
    warning = run_hook("recovery.drain_command", command, "gpu-001")
    assert warning == "recovery.drain_command failed: cannot reach ***"
    assert SECRET not in str(refused.value)


@pytest.mark.parametrize(
    ("override", "refusal"),
    [
        (f"slurm.setup=[export T={SECRET}, echo ${{HOME}}]", "slurm.setup, line 1: not valid"),
        (f"slurm={{setup: [export T={SECRET}", "slurm, line 1: not valid"),
        (f"slurm=[setup: {SECRET}]", "slurm: should be a section"),
    ],
)
def test_a_mistyped_override_is_refused_without_its_commands(override, refusal):
    with pytest.raises(UserError, match=refusal) as refused:
        load_settings("toy", [override])
    assert SECRET not in str(refused.value)


def test_a_released_run_has_them_hidden_at_its_next_start(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[2] / "stored/version-1", tmp_path / "stored")
    run, moved = RunDirectory(stored / "run"), [f"data.paths=[{stored}/data/text]"]
    settings = load_settings(str(run.settings), [*moved, *WITH_SECRETS])
    # What that release wrote for these settings. The last segment's size is in no cut yet.
    last = run.journal / "0005/events.jsonl"
    text = last.read_text().replace('"setup":[]', f'"setup":["export KEY={SECRET}"]', 1)
    notice = {"event": "notice", "t": 1.0, "level": "info"}
    notice["text"] = f'slurm.setup was [] and is now ["export KEY={SECRET}"]'
    first, rest = text.split("\n", 1)
    last.write_text("\n".join([first, json.dumps(notice, separators=(",", ":")), rest]))
    last.with_name("fold.json").write_text(first)
    for name in ("jobs/0001/train.sbatch", "jobs/0001/options.json", "wandb/run-1/config.yaml"):
        (run.root / name).parent.mkdir(parents=True, exist_ok=True)
        (run.root / name).write_text(SECRET)
    for folder in (run.root, run.root / "jobs/0001"):
        (folder / "settings.yaml").write_text(dump_settings(settings))
    assert len(exposed(stored)) == 7
    size, before = last.stat().st_size, list(read_events(run.journal))
    assert SECRET not in json.dumps([getattr(event, "settings", "") for event in before])

    resumed = ScriptedRun(settings).end("stopped")
    assert (exposed(stored), resumed.journal.state.step, last.stat().st_size) == ([], 12, size)
    differing = [new for old, new in zip(before, read_events(run.journal)) if old != new]  # noqa: B905
    assert [event.text for event in differing] == ["slurm.setup has changed"]
    assert Submission.all_of(run)[0].read_settings() == settings


def test_a_finished_run_has_them_hidden_too(tmp_path):
    settings = settings_for(tmp_path / "run", *WITH_SECRETS, "train.steps=2")
    run = RunDirectory(ScriptedRun(settings).launch().train(2).save().end().root)
    segment = run.journal / "0001/events.jsonl"
    segment.write_text(segment.read_text().replace('"slurm":{', f'"slurm":{{"setup":["{SECRET}"],'))
    run.settings.chmod(0o644)
    assert len(exposed(run.root)) == 2
    assert "already finished" in outlast("run", run.settings, "wandb.mode=disabled").stdout
    assert (exposed(run.root), run.read_settings()) == ([], settings)
