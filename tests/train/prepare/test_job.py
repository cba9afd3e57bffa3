import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from outlast.run.data import load_tokenizer
from outlast.run.errors import UserError
from outlast.train.prepare.inputs import find_files, share_out
from outlast.train.prepare.job import PrepareJob
from support.shards import numbered, texts, write_jsonl

TEXTS = [numbered(label, 8000) for label in "abc"]
ALL = [text for file in TEXTS for text in file]
IN_PROCESSES = pytest.param(8, marks=pytest.mark.slow)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in").mkdir()
    return [write_jsonl(tmp_path / "in" / f"{n}.jsonl", part) for n, part in enumerate(TEXTS)]


@pytest.fixture
def prefix(tmp_path):
    return str(tmp_path / "out" / "web")


def job(files, prefix, **options):
    return PrepareJob(files, prefix, load_tokenizer("bytes"), **{"workers": 2, **options})


def outputs(prefix):
    return sorted(path.name for path in Path(prefix).parent.iterdir())


@pytest.mark.parametrize("workers", [1, 3, IN_PROCESSES])
def test_the_output_keeps_the_input_order_on_any_number_of_cores(files, prefix, workers):
    reports = []
    job(files, prefix, workers=workers).run(reports.append)
    assert texts(prefix) == ALL
    assert outputs(prefix) == ["web.bin", "web.idx", "web.meta.json"]
    assert reports[-1] == sum(file.stat().st_size for file in files)


KILLED_AFTER = """
import itertools, os, signal, sys
from pathlib import Path
from outlast.run.data import load_tokenizer
from outlast.train.prepare import job, tasks
tasks.SAVE_EVERY_SECONDS, blocks = 0, itertools.count(1)
def report(_):
    if next(blocks) == 7:
        os.kill(os.getpid(), signal.SIGKILL)
files = [*map(Path, sys.argv[2:])]
job.PrepareJob(files, sys.argv[1], load_tokenizer("bytes"), workers=2).run(report)
"""


@pytest.mark.slow
def test_a_killed_job_leaves_nothing_that_looks_whole_and_picks_up_mid_file(files, prefix):
    killed = subprocess.run([sys.executable, "-c", KILLED_AFTER, prefix, *files], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert outputs(prefix) == ["web.partial"]
    with Path(f"{prefix}.partial/lane-0/tokens").open("ab") as tokens:
        tokens.write(b"written after the last mark")
    reports = []
    job(files, prefix).run(reports.append)
    assert reports[0] > files[0].stat().st_size + 200_000
    assert texts(prefix) == ALL


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".bin", ".meta.json", ".idx"])
def test_an_interruption_while_moving_into_place_is_finished_later(
    files, prefix, monkeypatch, suffix
):
    job(files[:1], prefix).run()
    replace = Path.replace

    def interrupted(path, target):
        if target == prefix + suffix:
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        job(files, prefix, overwrite=True).run()
    assert "web.idx" not in outputs(prefix)
    job(files, prefix).run()
    assert texts(prefix) == ALL


@pytest.mark.parametrize("workers", [2, IN_PROCESSES])
def test_a_bad_record_stops_the_job_unless_skipping_is_asked_for(files, prefix, workers):
    with files[2].open("a") as file:
        file.write('oops\n{"text": ""}\n{"text": 5}\n')
    with pytest.raises(UserError, match=r"2\.jsonl, line 8001: not valid JSON.*--skip-bad"):
        job(files, prefix, workers=workers).run()
    assert outputs(prefix) == ["web.partial"]
    outcome = job(files, prefix, skip_bad=True).run()
    assert (outcome.note.skipped, outcome.empty, len(outcome.problems)) == (2, 1, 2)
    assert texts(prefix) == ALL


def test_mending_a_file_redoes_that_file_but_not_earlier_ones(files, prefix):
    write_jsonl(files[1], ["old " * 99] * 1000 + [None])
    with pytest.raises(UserError, match="line 1001"):
        job(files, prefix).run()
    write_jsonl(files[1], TEXTS[1])
    reports = []
    job(files, prefix).run(reports.append)
    assert reports[0] > files[0].stat().st_size
    assert texts(prefix) == ALL


def test_a_finished_output_is_recognised_and_replaced_only_on_request(files, prefix):
    assert not job(files, prefix).run().was_done
    assert job(files, prefix).run().was_done
    with pytest.raises(UserError, match="--overwrite"):
        job(files[:1], prefix).run()
    assert texts(prefix) == ALL
    job(files[:1], prefix, overwrite=True).run()
    assert texts(prefix) == TEXTS[0]


@pytest.mark.slow
def test_two_jobs_cannot_write_one_output(files, prefix):
    def start_another(_):
        with pytest.raises(UserError, match="another `outlast prepare`"):
            job(files, prefix).run()

    job(files, prefix).run(start_another)
    assert texts(prefix) == ALL


def test_no_documents_make_no_output(tmp_path, prefix):
    with pytest.raises(UserError, match="no documents"):
        job([write_jsonl(tmp_path / "empty.jsonl", [])], prefix).run()
    assert outputs(prefix) == []


def test_folders_and_globs_stand_for_their_files_once(files, tmp_path):
    for name in ("README.txt", "web.meta.json", "web.bin", ".hidden.jsonl"):
        (tmp_path / "in" / name).touch()
    assert find_files([str(tmp_path / "in")]) == files
    assert find_files([str(files[2]), f"{tmp_path}/in/*.jsonl"]) == [files[2], *files[:2]]
    with pytest.raises(UserError, match="does not exist"):
        find_files([f"{tmp_path}/nothing*"])


def test_shares_cover_every_file_in_order_and_none_is_empty(tmp_path):
    rng, files = random.Random(0), [tmp_path / str(number) for number in range(12)]
    for _ in range(30):
        for file in files:
            file.touch()
            os.truncate(file, rng.choice([0, 1, 50, 10_000]))
        count = rng.randint(1, 12)
        shares = share_out(files, count)
        assert len(shares) == count
        assert all(shares)
        assert [file for share in shares for file in share] == files
