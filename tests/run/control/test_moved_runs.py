"""A run is its folder: copied, moved or renamed, it goes on there and leaves the original alone."""

import json
import shutil

import pytest

from outlast.launch.slurm.submission import note_queued
from outlast.report.publish.lock import publisher_lock
from outlast.report.publish.to_wandb import run_id
from outlast.report.status import read_status
from outlast.run.control.opening import open_offline, open_run
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_events
from outlast.run.pretrained.copies import Copy
from outlast.run.settings import load_settings, store_settings
from support.in_process import outlast
from support.runs import TINY
from support.scripted_run import ScriptedRun, settings_for
from support.snapshots import snapshot_bytes


def trained(root, *overrides):
    """Still running, at step 25 and with checkpoints of steps 10 and 20."""
    run, checkpoints = (
        ScriptedRun(settings_for(root, *overrides)).launch(),
        RunDirectory(root).checkpoints,
    )
    for step in (10, 20):
        checkpoints.write_shard(1, step, 0, snapshot_bytes(step))
        checkpoints.commit(1, step)
        run.train(step).save()
    return run.train(25)


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def resume(root):
    return ScriptedRun(load_settings(str(root / "settings.yaml")))


def wandb_id(root):
    events = read_events(root / "journal")
    return run_id([event for event in events if isinstance(event, ev.Started)])


def test_a_copy_is_steered_forked_and_resumed_without_touching_the_original(tmp_path):
    original = trained(tmp_path / "original").end("stopped").root
    copy, before = shutil.copytree(original, tmp_path / "copy"), contents(original)
    shutil.rmtree(copy / "cache")
    outlast("batch", copy, "--step", 3)
    outlast("change", copy, "optimizer.lr=1e-5")
    outlast("rewind", copy, "--to", 10)
    assert wandb_id(copy) != wandb_id(original)
    outlast("fork", copy, "--at", 10, "--output", tmp_path / "fork")
    identity = wandb_id(copy)
    assert resume(copy).end("stopped").root == copy
    assert wandb_id(copy) == identity
    assert RunDirectory(copy).checkpoints.steps() == [10]
    assert contents(original) == before


@pytest.mark.parametrize("fork", [False, True])
def test_a_renamed_run_goes_on_where_it_lies(tmp_path, fork):
    old = trained(tmp_path / "run").end("stopped").root
    if fork:
        outlast("fork", old, "--at", 20, "--output", old := tmp_path / "fork")
    identity, new = wandb_id(old), old.rename(tmp_path / "renamed")
    outlast("change", new, "optimizer.lr=1e-5")
    resumed = resume(new)
    assert (resumed.root, resumed.journal.state.saved_step) == (new, 20)
    resumed.end("stopped")
    assert wandb_id(new) == identity
    assert not old.exists()


def test_the_copy_of_a_live_run_is_not_live_and_has_no_agents_to_end(tmp_path):
    live = trained(tmp_path / "original")
    assert live.journal.sync()
    with publisher_lock(RunDirectory(live.root), "online"):
        leftovers = shutil.ignore_patterns("*.partial")
        copy = shutil.copytree(live.root, tmp_path / "copy", ignore=leftovers)
        claim = copy / "wandb/publisher-online.json"
        other = json.loads(claim.read_text())
        other["supervisor"] |= {"pid_space": "another host's"}
        claim.write_text(json.dumps(other))
        assert publisher_lock(RunDirectory(copy), "online").rival() is None
    assert outlast("stop", copy).stdout.startswith("not running")
    journal, past = open_run(load_settings(str(copy / "settings.yaml")), lambda event: None)
    journal.close()
    assert past.ended, "or its supervisor would take the original's agents for orphans"
    with pytest.raises(UserError, match="already has a supervisor"):
        resume(live.root)
    live.end()


def test_the_copy_of_a_queued_run_has_no_job(tmp_path):
    original = RunDirectory(trained(tmp_path / "original").end("stopped").root)
    note_queued(original, "7")
    copy = RunDirectory(shutil.copytree(original.root, tmp_path / "copy"))
    assert [read_status(run).state for run in (original, copy)] == ["queued", "stopped"]


def test_a_copy_that_links_to_the_originals_checkpoints_is_refused(tmp_path):
    original = trained(tmp_path / "original").end("stopped").root
    (original / "checkpoints").rename(tmp_path / "scratch")
    (original / "checkpoints").symlink_to(tmp_path / "scratch")
    copy = shutil.copytree(original, tmp_path / "copy", symlinks=True)
    refusal = "a link gives both the same checkpoints"
    with pytest.raises(UserError, match=refusal):
        resume(copy)
    assert refusal in outlast("rewind", copy, "--to", 10, status=2).stderr
    run = RunDirectory(copy)
    journal, _ = open_offline(run, run.read_settings(), trains=True)  # as a refused job does
    journal.write(ev.Ended("failed", refusal))
    journal.close()
    with pytest.raises(UserError, match=refusal):
        resume(copy)
    assert RunDirectory(original).checkpoints.steps() == [10, 20]
    resume(original).end("stopped")


@pytest.mark.parametrize("fork", [False, True])
def test_a_run_whose_checkpoints_are_gone_starts_over_only_when_asked(tmp_path, fork):
    root = trained(tmp_path / "run").end("stopped").root
    if fork:
        outlast("fork", root, "--at", 20, "--output", root := tmp_path / "fork")
    shutil.rmtree(root / "checkpoints")
    before = contents(root)
    for command in (["run"], ["submit", "--dry-run"]):
        refusal = outlast(*command, root / "settings.yaml", status=2).stderr
        assert "has saved step 20" in refusal and f"outlast rewind {root} --to 0" in refusal
    assert contents(root) == before
    if not fork:
        outlast("rewind", root, "--to", 0)
        assert resume(root).end("stopped").journal.state.step == 0


@pytest.mark.slow
def test_a_run_that_is_moved_while_it_trains_stops_with_every_step_in_its_folder(run, tmp_path):
    run.start("toy", *TINY, "train.steps=1000000", "recovery.standby=false").until_step(3)
    moved = RunDirectory(run.path.rename(tmp_path / "moved"))
    assert "has been moved or deleted" in run.finish().output
    status = read_status(moved)
    assert (status.state, moved.checkpoints.steps()) == ("stopped", [status.step])
    assert moved.checkpoints.open(status.step).verify()
    assert run.directory.checkpoints.steps() == []


def test_paths_into_the_folder_move_with_it(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    for folder in (old / "journal/0001", old / "data", old / "indexes", old / "tokenizer"):
        folder.mkdir(parents=True)
    inside = [f"data.paths={old}/data/text", f"data.cache={old}/indexes"]
    store_settings(old, settings_for(old, *inside, f"data.tokenizer={old}/tokenizer"))
    shutil.copytree(old, new, ignore=shutil.ignore_patterns("data", "indexes"))
    data = load_settings(str(new / "settings.yaml")).data
    assert (data.tokenizer, data.cache) == (f"{new}/tokenizer", f"{new}/indexes")
    assert data.all_paths == [f"{old}/data/text"], "the copy has none of its own to read"


def test_every_way_to_name_a_runs_own_settings_means_its_folder(tmp_path):
    old = trained(tmp_path / "old").end("stopped").root
    (old / "jobs/0001").mkdir(parents=True)
    (old / "jobs/0001/train.sbatch").touch()
    shutil.copy(old / "settings.yaml", old / "jobs/0001")
    new = shutil.copytree(old, tmp_path / "new")
    (tmp_path / "child.yaml").write_text("extends: new/settings.yaml")
    (tmp_path / "link.yaml").symlink_to(new / "settings.yaml")
    for config in (
        new / "jobs/0001/settings.yaml",
        tmp_path / "child.yaml",
        tmp_path / "link.yaml",
    ):
        assert load_settings(str(config)).run.dir == str(new)
    assert load_settings(str(new / "settings.yaml"), ["run.dir=/x"]).run.dir == "/x"
    # Outside a run it is the user's own file, whatever it is called.
    assert load_settings(shutil.copy(new / "settings.yaml", tmp_path)).run.dir == str(old)


@pytest.mark.parametrize("url", ["s3://bucket/x", "gs://bucket/x", "https://host.invalid/x"])
def test_a_url_is_no_place_to_write(tmp_path, monkeypatch, url):
    run = trained(tmp_path / "run").end("stopped").root
    (tmp_path / "text.txt").write_text("some words")
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    commands = [
        ["run", "toy", f"run.dir={url}"],
        ["submit", "toy", f"data.cache={url}"],
        ["run", "toy", f"cluster.history={url}"],
        ["prepare", tmp_path / "text.txt", "--tokenizer", "bytes", "--output", url],
        ["export", run, "--output", url],
        ["fork", run, "--at", 10, "--output", url],
        ["report", run, "--html", url],
        ["nodes", "exclude", "gpu-001", "--history", url],
        ["watch", run, "--once", "--state", url],
    ]
    for command in commands:
        assert "mounted file system, not a URL" in outlast(*command, status=2).stderr
    monkeypatch.setenv("OUTLAST_HISTORY", url)
    assert "not a URL" in outlast("nodes", "exclude", "gpu-001", status=2).stderr
    assert list(here.iterdir()) == []


def test_the_copy_of_a_source_inside_the_run_follows_a_move(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    Copy.of_tokenizer(old).replace(f"{old}/source", {})
    Copy.of_source(old).replace("lab/model", {})
    old.rename(new)
    assert Copy.of_tokenizer(new).origin == f"{new}/source"
    assert Copy.of_source(new).origin == "lab/model"
