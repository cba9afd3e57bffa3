import os

import pytest

from outlast.run.data import load_tokenizer, source_tokens
from support import runs
from support.in_process import outlast
from support.shards import data_settings, documents, numbered, prepared, texts, write_jsonl

GPT2 = "openai-community/gpt2"


@pytest.mark.slow
def test_prepare_tokenises_by_name_without_importing_torch(tmp_path):
    given = ["Hello world", "naïve 🙂"]
    source = write_jsonl(tmp_path / "a.jsonl", [*given, None])
    arguments = ["prepare", source, "--tokenizer", GPT2, "--output", tmp_path / "web"]
    refused = outlast(*arguments, status=2)
    assert refused.stderr.startswith(f"outlast: {source}, line 3: ")

    done = runs.outlast(*arguments, "--skip-bad", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "Skipped 1 bad record." in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tokenizers" in imported
    assert "torch" not in imported
    tokenizer = load_tokenizer(GPT2)
    assert documents(tmp_path / "web") == [[*tokenizer.encode(text), 50256] for text in given]


def test_a_job_arrays_parts_make_one_source(tmp_path):
    files = [write_jsonl(tmp_path / f"{n}.jsonl", [str(n) * 99]) for n in range(4)]
    arguments = ["prepare", *files, "--tokenizer", "bytes", "--output", tmp_path / "web", "--part"]
    for part, status in {"0/2": 0, "1/2": 0, "2/2": 2}.items():
        outlast(*arguments, part, status=status)
    assert texts(tmp_path / "web-00001-of-00002") == ["2" * 99, "3" * 99]
    assert source_tokens(data_settings(tmp_path, [f"{tmp_path}/web"])) == [("web", 1, 400)]


@pytest.mark.slow
def test_index_builds_ahead_of_the_job(tmp_path):
    web = prepared(tmp_path / "web", numbered("w", 100_000))
    done = runs.outlast("index", "toy", f"run.dir={tmp_path}/run", f"data.paths={web}")
    assert (done.returncode, done.stderr) == (0, "")
    assert "ready for 3,200 samples" in done.stdout
    assert len(list((tmp_path / "run/cache/indexes").iterdir())) == 1
