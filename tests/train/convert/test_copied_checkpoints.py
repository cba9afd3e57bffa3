"""A checkpoint's folder works without its run, and several can be averaged."""

import json
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file

from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.model.weights import EMBEDDING, Region
from outlast.run.pretrained.copies import Copy
from outlast.run.pretrained.fetching import fetch_weights
from outlast.run.pretrained.resolving import resolve_settings
from outlast.run.saving import store
from outlast.run.saving.averaging import MeanWeights
from outlast.run.saving.locating import open_checkpoint
from outlast.run.settings.commands import COMMANDS
from outlast.train.convert.sources import open_weights
from support.in_process import in_process
from support.pretrained import BEGIN, leave_checkpoint, prepare, read, write, write_source
from support.scripted_run import ScriptedRun

STORED = Path(__file__).parents[2] / "stored"
SECRET = "hunter2-token"


def train(settings, *steps, edits=()):
    """In each checkpoint, every weight equals the step. Gives the commits' notices."""
    scripted, events = ScriptedRun(settings).launch(), []
    for edit in edits:
        scripted.write(edit)
    saves = store.CheckpointStore(settings, scripted.journal, starts_jobs=False)
    for step in steps:
        scripted.train(step)
        leave_checkpoint(RunDirectory.of(settings), settings.model, step)
        events += saves.commit(1, step, 0)
        scripted.write(events[-1])
    scripted.end("stopped")
    return [event.text for event in events if isinstance(event, ev.Notice)]


@pytest.fixture
def run(tmp_path):
    """It began from a source, and the source, with its tokenizer, is gone."""
    source = write_source(tmp_path / "source")
    write(source / "generation_config.json", {"temperature": 0.6})
    data = prepare(tmp_path / "text", ["Some words. " * 40] * 200, source)
    private = [f"{key}=[--{SECRET}]" for key in COMMANDS if key != "health.script"]
    private += [f"wandb.entity={SECRET}", "checkpoint.milestone_every_steps=1000"]
    given = [f"run.dir={tmp_path}/run", f"model.init_from={source}", f"data.paths=[{data}]"]
    settings = resolve_settings("toy", [*given, *private])
    change = ev.Changed(2, {"optimizer.clip": 0.5}, by=SECRET)
    assert train(settings, 1, 2, 6, edits=[change]) == []
    shutil.rmtree(source)
    return RunDirectory.of(settings)


def copied(run, step, to):
    return shutil.copytree(run.checkpoints.path(step), to)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_a_copy_exports_what_its_run_did_and_holds_no_secret(run, tmp_path):
    in_process("export", run.root, "--step", 2, "--output", tmp_path / "from-run")
    kept = run.root / "tokenizer/tokenizer.json"
    assert kept.samefile(run.checkpoints.path(2) / "tokenizer/tokenizer.json"), "it takes no room"
    first, copy = copied(run, 1, tmp_path / "first"), copied(run, 2, tmp_path / "any name")
    assert SECRET in run.settings.read_text()
    shutil.rmtree(run.root)
    for data in tmp_path.glob("text.*"):
        data.unlink()
    before = files_in(copy)
    assert not any(SECRET.encode() in content for content in before.values())
    in_process("export", copy, "--output", tmp_path / "from-copy")
    assert files_in(tmp_path / "from-copy") == files_in(tmp_path / "from-run")
    assert read(tmp_path / "from-copy/generation_config.json")["temperature"] == 0.6
    assert files_in(copy) == before
    with open_checkpoint(first) as one, open_checkpoint(copy) as two:
        assert [(each.step, each.settings.optimizer.clip) for each in (one, two)] == [
            (1, 1.0),
            (2, 0.5),
        ]
    assert "It has 2." in in_process("export", copy, "--step=1", "--output=x", status=2)


def test_a_new_run_starts_from_a_copy_and_outlives_it(run, tmp_path):
    copy = copied(run, 6, tmp_path / "copy")
    shutil.rmtree(run.root)
    given = [f"run.dir={tmp_path}/new", f"model.init_from={copy}", f"data.paths=[{tmp_path}/text]"]
    settings = resolve_settings("toy", given)
    assert (settings.model.hidden, settings.data.tokenizer) == (16, str(copy))
    fetch_weights(settings)
    assert (open_weights(settings).read(Region(EMBEDDING, 0, 0, 264, 16)) == 6).all()
    with pytest.raises(UserError, match=r"model\.hidden=32: .* has 16"):
        resolve_settings("toy", [*given, "model.hidden=32"])
    with (copy / "rank-00000.safetensors").open("r+b") as shard:
        shard.seek(10_000)
        shard.write(b"\xff")
    with pytest.raises(UserError, match=r"is damaged: .* fails its checksum"):
        open_weights(settings)
    assert "fails its checksum" in in_process("export", copy, "--output", tmp_path / "x", status=2)
    assert train(settings, 1) == []
    shutil.rmtree(copy)
    assert resolve_settings("toy", given).model == settings.model
    in_process("export", tmp_path / "new", "--output", tmp_path / "out")
    assert read(tmp_path / "out/config.json")["bos_token_id"] == BEGIN
    assert read(tmp_path / "out/generation_config.json")["temperature"] == 0.6


def test_a_forks_first_checkpoint_stands_alone_too(run, tmp_path):
    in_process("fork", run.root, "--at", 2, "--output", tmp_path / "fork")
    copy = copied(RunDirectory(tmp_path / "fork"), 2, tmp_path / "copy")
    assert files_in(run.checkpoints.path(2)).keys() - files_in(copy).keys() == {"pinned"}
    (run.root / "data.json").unlink()  # as in a run of the last release
    in_process("fork", run.root, "--at", 2, "--output", tmp_path / "of-old")
    assert "data.json" in files_in(RunDirectory(tmp_path / "of-old").checkpoints.path(2))


def test_a_version_1_checkpoint_works_inside_its_run_and_says_so_outside(tmp_path):
    stored = shutil.copytree(STORED / "version-1", tmp_path / "stored")
    inside = stored / "run/checkpoints/step-000000012"
    assert "Exported step 12" in in_process("export", inside, "--output", tmp_path / "out")
    settings = resolve_settings("toy", [f"model.init_from={inside}"])
    weights = open_weights(settings).read(Region(EMBEDDING, 0, 0, 2, settings.model.hidden))
    assert (weights == load_file(tmp_path / "out/model.safetensors")[EMBEDDING][:2]).all()
    bare = shutil.copytree(inside, tmp_path / "bare")
    assert "inside its run" in in_process("export", bare, "--output", tmp_path / "x", status=2)
    with pytest.raises(UserError, match="inside its run"):
        resolve_settings("toy", [f"model.init_from={bare}"])


@pytest.mark.parametrize("content", ["", "[]", '{"settings": {}, "edits": []}', '{"version": 2}'])
def test_a_damaged_description_is_named(run, tmp_path, content):
    (copied(run, 1, tmp_path / "copy") / "run.json").write_text(content)
    said = in_process("export", tmp_path / "copy", "--output", tmp_path / "x", status=2)
    assert "run.json is damaged, or from a newer" in said


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("run.json", '"rope_theta": ', '"rope_theta": 1'),
        ("data.json", '"largest_token_seen":', '"largest_token_seen":1'),
        ("tokenizer/tokenizer.json", "false", "true"),
        ("init_from/generation_config.json", "0.6", "0.7"),
        ("tokenizer/tokenizer_config.json", None, None),
    ],
)
def test_damage_that_still_parses_reaches_no_export_and_no_new_run(run, tmp_path, name, old, new):
    copy = copied(run, 1, tmp_path / "copy")
    (copy / "run.json").write_bytes((copy / "run.json").read_bytes().replace(b"\n", b"\r\n"))
    resolve_settings("toy", [f"model.init_from={copy}"])
    if old:
        (copy / name).write_text((copy / name).read_text().replace(old, new))
    else:
        (copy / name).unlink()
    problem = f"{name} fails its checksum" if old else f"{name} is missing"
    assert problem in in_process("export", copy, "--output", tmp_path / "x", status=2)
    with pytest.raises(UserError, match=problem):
        resolve_settings("toy", [f"model.init_from={copy}"])


@pytest.mark.parametrize(
    ("name", "damage"),
    [("run.json", "edit"), ("run.json", "lose"), ("data.json", "edit"), ("data.json", "lose")],
)
def test_the_listing_calls_no_checkpoint_valid_whose_copy_would_be_refused(run, name, damage):
    assert "DAMAGED" not in in_process("checkpoints", run.root)
    text = (file := run.checkpoints.path(2) / name).read_text()
    file.unlink()  # it may be a link
    if damage == "edit":
        file.write_text(text.replace("1", "2"))
    first, second, last = json.loads(in_process("checkpoints", run.root, "--json", status=1))
    assert (first["valid"], second["valid"], last["valid"]) == (True, False, True)
    assert name in second["problem"] and "can resume" in second["problem"]


def test_a_run_whose_source_has_gone_shows_its_batches_and_takes_new_data(run, tmp_path):
    assert "Some words" in in_process("batch", run.root, "--step", 3)
    assert "changed from step 7" in in_process("change", run.root, "data.paths=[sample]")


def test_what_a_run_does_later_leaves_its_checkpoints_linked_files_alone(run, tmp_path):
    checkpoint, record = run.checkpoints.path(2), run.root / "data.json"
    assert record.samefile(checkpoint / "data.json")
    before = files_in(checkpoint)
    more = prepare(tmp_path / "more", ["Other words. " * 40] * 200, run.root / "tokenizer")
    in_process("change", run.root, f"data.paths=[{more}]", "train.steps=300")
    Copy.of_tokenizer(run.root).replace("other", {"tokenizer.json": record})
    assert record.read_bytes() != before["data.json"]
    assert files_in(checkpoint) == before


def test_a_description_that_cannot_be_written_costs_no_checkpoint(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(store, "describe", full)
    (notice,) = train(resolve_settings("toy", [f"run.dir={tmp_path}/run"]), 1)
    assert "step 1 can be used only inside its run" in notice
    in_process("export", tmp_path / "run", "--output", tmp_path / "out")


def test_the_mean_of_checkpoints_is_exported_from_a_run_or_from_copies(run, tmp_path):
    copies = shutil.copytree(run.checkpoints.folder, tmp_path / "copies")
    for path, steps, mean in [(run.root, "6,1,2", 3), (copies, "1, 2", 1.5)]:
        output = tmp_path / f"mean-{mean}"
        in_process("export", path, "--average", steps, "--output", output)
        assert all(
            (each == mean).all() for each in load_file(output / "model.safetensors").values()
        )
        origin = read(output / "config.json")["outlast"]
        assert origin["averaged"] == sorted(json.loads(f"[{steps}]"))
    for options, refusal in [
        (["--average=1,3"], "no checkpoint of step 3. It has 1, 2, 6."),
        (["--average=1,1"], "twice"),
        (["--average=1"], "two or more"),
        (["--average=1,x"], "two or more"),
        (["--average=1,2", "--step=2"], "either"),
    ]:
        assert refusal in in_process("export", run.root, *options, "--output=x", status=2)
    described = read(copies / "step-000000002/run.json")
    described["settings"]["model"]["rope_theta"] = 7.0
    del described["checksum"]
    write(copies / "step-000000002/run.json", described)
    said = in_process("export", copies, "--average=1,2", "--output", tmp_path / "x", status=2)
    assert "model.rope_theta is" in said and not (tmp_path / "x").exists()


def test_averaging_takes_no_more_memory_for_more_checkpoints(run):
    def peak(count):
        alike = SimpleNamespace(settings=opened.settings, weights=opened.weights)
        mean = MeanWeights([alike] * count)
        tracemalloc.start()
        mean.read(Region(EMBEDDING, 0, 0, 264, 16))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    with open_checkpoint(run.root) as opened:
        assert peak(50) < 1.5 * peak(2)
