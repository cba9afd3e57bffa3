"""A run reads the files that it began with. tests/train/data has what a rank does about it."""

import json
import os
import shutil
from pathlib import Path

import msgspec
import pytest

from outlast.run.data import checksums
from outlast.run.data.record import RECORD, DataRecord
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_events, read_state
from outlast.run.schedule.data import check_run_data, data_problem
from support.in_process import in_process, outlast
from support.scripted_run import ScriptedRun, settings_for
from support.shards import numbered, prepared
from support.snapshots import snapshot_bytes


@pytest.fixture
def pool(tmp_path):
    prepared(tmp_path / "pool/a", numbered("a", 200))
    prepared(tmp_path / "pool/b", numbered("b", 30_000))
    return tmp_path / "pool"


@pytest.fixture
def begun(tmp_path, pool):
    """Stopped at step 10, with a checkpoint."""
    run = RunDirectory(tmp_path / "run")
    scripted = ScriptedRun(settings_for(run.root, f"data.paths={pool}")).launch().train(10)
    run.checkpoints.write_shard(1, 10, 0, snapshot_bytes(10))
    run.checkpoints.commit(1, 10)
    scripted.save().end("stopped")
    return run


def resume(run, *overrides):
    """Gives the shards that the ranks would read, and the warnings."""
    seen = []
    ScriptedRun(settings_for(run.root, *overrides), seen.append).end("stopped")
    warnings = [each.text for each in seen if isinstance(each, ev.Notice) and each.level != "info"]
    return sorted(shard.prefix for shard in DataRecord.read(run).shards), warnings


def edit_one_token(prefix):
    """Between the windows that a shard's identity covers, and with its mtime kept."""
    path = Path(f"{prefix}.bin")
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 12 * 2)
        file.write(b"#\0")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def files_in(run):
    return {path: path.read_bytes() for path in run.root.rglob("*") if path.is_file()}


def batch(run, step=3):
    return json.loads(outlast("batch", run.root, "--step", step, "--json").stdout)


def test_added_files_are_unused_and_announced_even_if_they_are_unfinished(begun, pool):
    def answers():
        config = ("toy", f"run.dir={begun.root}", f"data.paths={pool}")
        plan = json.loads(outlast("plan", *config, "--json").stdout)
        return batch(begun), in_process("index", *config).splitlines()[-2:], plan

    before = answers()
    more = prepared(pool / "new/more", numbered("m", 9000))
    (pool / "unfinished.partial").mkdir()
    (pool / "half.bin").write_bytes(b"12")
    assert answers() == before
    said = in_process("submit", begun.settings, "train.device=cpu", "--dry-run")
    shards, (warning,) = resume(begun, f"data.paths={pool}")
    assert shards == [f"{pool}/a", f"{pool}/b"]
    assert f"unused: {more}. " in warning and "outlast change" in warning and warning in said
    assert len({each.data for each in read_events(begun.journal) if type(each) is ev.Started}) == 1


def test_added_files_can_be_taken_up_as_the_warning_says_and_are_then_recorded_too(begun, pool):
    more = prepared(pool / "new/more", numbered("m", 30_000))
    said = in_process("change", begun.root, f"data.paths=[1, {pool}, 1, {pool}/new]")
    assert "unused" not in said
    later = prepared(pool / "new/later", numbered("l", 200))
    shards, (warning,) = resume(begun, f"data.paths={pool}")
    assert (shards, f"unused: {later}. " in warning) == ([f"{pool}/a", f"{pool}/b", more], True)
    assert {row["shard"] for row in batch(begun, 11) if row["source"] == "new"} == {more}
    edit_one_token(more)
    with pytest.raises(UserError, match=f"from step 11, {more}.bin has changed"):
        resume(begun, f"data.paths={pool}")


def test_the_files_of_a_withdrawn_change_are_no_longer_the_runs(begun, pool):
    other = prepared(pool.with_name("other"), numbered("o", 200))
    for paths in (other, pool):
        in_process("change", begun.root, "--from", 50, f"data.paths={paths}")
    assert {shard.prefix for shard in DataRecord.read(begun).shards} == {f"{pool}/a", f"{pool}/b"}


@pytest.mark.parametrize(
    ("change", "how"),
    [
        (edit_one_token, "has changed"),
        (lambda prefix: prepared(prefix, numbered("b", 30_000)[::-1]), "has changed"),
        (lambda prefix: Path(f"{prefix}.bin").unlink(), "has gone"),
    ],
)
def test_a_change_in_place_is_refused_by_name_and_nothing_is_written(begun, pool, change, how):
    change(pool / "b")
    before, complaint = files_in(begun), f"{pool}/b.bin {how} since the run began"
    for command in (
        ["run", begun.settings],
        ["submit", begun.settings, "--dry-run"],
        ["index", begun.settings],
        ["batch", begun.root, "--step", 1],
        ["fork", begun.root, "--at", 10, "--output", pool.parent / "fork"],
    ):
        assert complaint in in_process(*command, status=2)
    assert complaint in data_problem(begun.read_settings(), read_state(begun.journal))
    assert files_in(begun) == before
    prepared(pool / "b", numbered("b", 30_000))
    assert resume(begun, f"data.paths={pool}") == ([f"{pool}/a", f"{pool}/b"], [])


def test_a_copy_is_the_same_data_wherever_it_lies_and_whatever_it_is_called(begun, pool):
    tokens = [row["tokens"] for row in batch(begun)]
    copy = shutil.copytree(pool, pool.with_name("copy"), copy_function=shutil.copyfile)
    shutil.rmtree(pool)
    extra = prepared(copy / "extra", numbered("e", 200))
    shards, (warning,) = resume(begun, f"data.paths={copy}")
    assert (shards, extra in warning) == ([f"{copy}/a", f"{copy}/b"], True)
    for path in copy.glob("b.*"):
        path.rename(path.with_name(f"z{path.name}"))
    assert resume(begun, f"data.paths={copy}")[0] == [f"{copy}/a", f"{copy}/zb"]
    assert [row["tokens"] for row in batch(begun)] == tokens


@pytest.mark.parametrize("move", [shutil.move, shutil.copytree])
def test_the_sources_of_a_change_follow_the_data_and_the_runs_folder(begun, pool, move):
    prepared(begun.root / "extra/e", numbered("e", 9000))
    in_process("change", begun.root, f"data.paths=[1, {pool}, 1, {begun.root}/extra]")
    tokens, run, data = [row["tokens"] for row in batch(begun, 11)], begun, pool
    for name in ("second", "third"):
        run = RunDirectory(Path(move(run.root, run.root.with_name(f"{name}-run"))))
        data = move(data, pool.with_name(name))
        shards, warnings = resume(run, f"data.paths={data}")
        assert (set(shards), warnings) == ({f"{data}/a", f"{data}/b", f"{run.root}/extra/e"}, [])
    assert [row["tokens"] for row in batch(run, 11)] == tokens
    shutil.rmtree(begun.root, ignore_errors=True)  # its sound file would be read instead
    edit_one_token(run.root / "extra/e")
    with pytest.raises(UserError, match=f"{run.root}/extra/e.bin has changed"):
        resume(run, f"data.paths={data}")


def test_a_change_to_a_run_that_has_just_moved_keeps_to_its_recorded_files(begun, pool):
    resume(begun, f"data.paths={shutil.move(pool, begun.root / 'pool')}")
    run = RunDirectory(begun.root.rename(begun.root.with_name("moved")))
    inside, other = run.root / "pool", prepared(pool.with_name("other"), numbered("o", 9000))
    prepared(inside / "added", numbered("m", 200))
    in_process("change", run.root, f"data.paths=[1, {inside}, 1, {other}]")
    assert resume(run, f"data.paths={inside}")[0] == [f"{inside}/a", f"{inside}/b", other]


def test_other_data_at_another_path_is_refused(begun, pool):
    copy = shutil.copytree(pool, pool.with_name("copy"))
    extra = prepared(pool.with_name("extra"), numbered("e", 200))
    with pytest.raises(UserError, match=f"{extra} has none of the run's files"):
        resume(begun, f"data.paths=[[{pool}, {extra}]]")
    with pytest.raises(UserError, match="has 2 sources, and the run began with 1"):
        resume(begun, f"data.paths=[{pool}, {extra}]")
    with pytest.raises(UserError, match=r"validation_fraction was 0\.01 and is now 0\.1"):
        resume(begun, f"data.paths={pool}", "data.validation_fraction=0.1")
    edit_one_token(copy / "b")
    with pytest.raises(UserError, match=f"{copy} has no copy of {pool}/b.bin"):
        resume(begun, f"data.paths={copy}")
    assert "extra: " in in_process("index", begun.settings, f"data.paths=[{pool}, {extra}]")


def test_a_fork_has_the_files_of_its_source(begun, pool):
    prepared(pool / "more", numbered("m", 9000))
    fork = RunDirectory(pool.with_name("fork"))
    in_process("fork", begun.root, "--at", 10, "--output", fork.root)
    assert batch(fork, 11) == batch(begun, 11)
    edit_one_token(pool / "b")
    assert f"{pool}/b.bin has changed" in in_process("run", fork.settings, status=2)


def test_before_its_first_step_a_run_takes_the_files_that_are_there(tmp_path, pool):
    run = RunDirectory(tmp_path / "run")
    resume(run, f"data.paths={pool}")
    edit_one_token(pool / "b")
    prepared(pool / "c", numbered("c", 200))
    assert resume(run, f"data.paths={pool}") == ([f"{pool}/{name}" for name in "abc"], [])


@pytest.mark.parametrize("has_cache", [False, True])
def test_a_run_with_only_a_fingerprint_gets_a_record_if_that_proves_its_files(
    begun, pool, has_cache
):
    if has_cache:
        listed = msgspec.to_builtins(DataRecord.read(begun).catalogue(begun.read_settings()))
        for shard in listed["sources"][0]["shards"]:
            del shard["checksums"], shard["packaged"]
        begun.cache.mkdir(exist_ok=True)
        (begun.cache / "catalogue-0.json").write_text(json.dumps(listed))
    (begun.root / RECORD).unlink()
    more = prepared(pool / "more", numbered("m", 200))
    prepared(pool / "a", numbered("x", 200))
    refusal = f"{pool}/a.bin has changed" if has_cache else "it has no list of those"
    with pytest.raises(UserError, match=refusal):
        resume(begun, f"data.paths={pool}")
    prepared(pool / "a", numbered("a", 200))
    if not has_cache:  # then only their times tell which files are new
        prepared(pool / "more", numbered("m", 200))
    shards, (warning,) = resume(begun, f"data.paths={pool}")
    assert (shards, more in warning) == ([f"{pool}/a", f"{pool}/b"], True)
    edit_one_token(pool / "b")
    with pytest.raises(UserError, match=f"{pool}/b.bin has changed"):
        resume(begun, f"data.paths={pool}")


def test_a_shard_that_is_too_large_to_read_whole_is_known_by_its_note(tmp_path, monkeypatch):
    monkeypatch.setattr("outlast.run.data.record.CHECKSUM_BYTES", 0)
    monkeypatch.setattr(checksums, "FEWEST_WINDOWS", 2)
    texts, run = numbered("b", 30_000), RunDirectory(tmp_path / "run")
    paths = f"data.paths={prepared(tmp_path / 'big', texts)}"
    ScriptedRun(settings_for(run.root, paths)).launch().train(3).end("stopped")
    (tmp_path / "big.bin").touch()
    assert "too large to compare whole" in resume(run, paths)[1][0]
    assert resume(run, paths)[1] == []
    texts[5000] = texts[5000].upper()
    prepared(tmp_path / "big", texts)
    with pytest.raises(UserError, match=r"big\.bin has changed, as its \.meta\.json shows"):
        resume(run, paths)


def test_a_damaged_record_is_named(begun, pool):
    os.truncate(begun.root / RECORD, 50)
    with pytest.raises(UserError, match=r"data\.json is damaged"):
        resume(begun, f"data.paths={pool}")


def test_a_resume_reads_no_file_whose_times_are_as_they_were(begun, pool, monkeypatch):
    Path(f"{pool}/b.bin").touch()
    resume(begun, f"data.paths={pool}")
    monkeypatch.delattr(os, "pread")
    assert check_run_data(begun.read_settings(), read_state(begun.journal)).warnings == []


def test_small_files_are_read_whole_and_large_ones_share_what_is_left_of_the_budget(tmp_path):
    window = checksums.WINDOW_BYTES
    assert checksums.windows_within(100 * window, [window, 40 * window]) > 40
    assert checksums.windows_within(100 * window, [10 * window, 2**40, 2**40]) == 45
    assert checksums.windows_within(100 * window, [2**40] * 5000) == checksums.FEWEST_WINDOWS
    (path := tmp_path / "terabyte").touch()
    os.truncate(path, 2**40)
    known = checksums.take_checksum(path, 16)
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"x", 2**40 - 1)
    with pytest.raises(checksums.DataChanged):
        checksums.CheckedFile(path, known)
