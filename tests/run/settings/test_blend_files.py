import json

import pytest

from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.journal.reading import read_state
from outlast.run.schedule.data import check_run_data
from outlast.run.settings import load_settings
from support.in_process import in_process
from support.scripted_run import ScriptedRun, settings_for
from support.shards import numbered, prepared


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(text, encoding="utf-8"):
        (tmp_path / "blend").write_bytes(text.encode(encoding))
        sources = load_settings("toy", ["data.blend_file=blend"]).data.paths
        return [(each.weight, each.path[0].removeprefix(f"{tmp_path}/")) for each in sources]

    monkeypatch.chdir(tmp_path)
    return read


@pytest.mark.parametrize(
    "text",
    ["30 /d/a 70 /d/b", "0.3 /d/a\n\n7E-1\t/d/b\n", "/d/a\n/d/b\n", "/d/a /d/b /d/c", "1. a +2 b"],
)
def test_a_text_file_gives_the_blend_that_megatron_reads_in_it(read, text):
    from megatron.core.datasets.utils import get_blend_from_list

    prefixes, weights = get_blend_from_list(text.split())
    expected = list(zip(weights or [None] * len(prefixes), prefixes, strict=True))
    assert read(text) == expected
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(text.replace("\n", "\r\n"), encoding) == expected


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ({"train": "3 a 1 b", "valid": "1 v", "test": "1 t"}, [(3, "a"), (1, "b"), (0, "v")]),
        ({"train": ["1.0", "a b"], "valid": [1, "v", 1, "a b"]}, [(1, "a b"), (0, "v")]),
        ({"train": ["a", "b"], "valid": ["v"], "test": []}, [(None, "a"), (None, "b"), (0, "v")]),
        ({"train": "a", "valid": None, "test": None}, [(None, "a")]),
    ],
)
def test_a_per_split_file_gives_its_valid_prefixes_no_weight(read, splits, expected):
    text = json.dumps(splits, indent=2)
    assert read(text) == read(text.replace("\n", "\r\n"), "utf-8-sig") == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (" \n", "names no prefix"),
        ("0.3 a b", "b has no weight"),
        ("0.3 a 0.7", "the weight 0.7 has no prefix"),
        ("-1 a", "greater than or equal to 0"),
        ("nan a", "finite"),
        ("1 s3://bucket/a", "not a URL"),
        ('{"train": "a",\n}', "not valid JSON"),
        ('{"train": "a", "validation": "b"}', 'only "valid" and "test"'),
        ('{"train": [[1, "a"]]}', "flat list"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(read, text, words):
    with pytest.raises(UserError, match=f"data.blend_file=blend: .*{words}"):
        read(text)


def test_an_edited_file_alters_a_run_only_through_change(tmp_path):
    a, b = (prepared(tmp_path / name, numbered(name, 200)) for name in "ab")
    file, run = tmp_path / "blend.txt", RunDirectory(tmp_path / "run")
    file.write_text(f"1 {a}\n1 {b}\n")
    first = settings_for(run.root, f"data.blend_file={file}")
    ScriptedRun(first).launch().train(5).save().end("stopped")
    file.write_text(f"1 {a}\n3 {b}\n")
    assert run.read_settings() == first
    with pytest.raises(UserError, match=r"data\.paths was"):
        ScriptedRun(settings_for(run.root, f"data.blend_file={file}"))
    assert "a 25.0%, b 75.0%" in in_process("change", run.root, f"data.blend_file={file}")
    file.unlink()
    state = read_state(run.journal)
    assert [source["weight"] for source in state.edits[0].values["data.paths"]] == [1, 3]
    assert check_run_data(run.read_settings(), state).fingerprint == state.started.data
    assert "cannot read" in in_process("change", run.root, f"data.blend_file={file}", status=2)
