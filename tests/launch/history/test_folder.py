import subprocess
import sys

import pytest

from outlast.launch.history import NodeRecord, default_history_folder, read_records, write_record


@pytest.mark.slow
def test_writers_at_once_lose_nothing_and_a_reader_sees_no_half_record(tmp_path):
    code = """
import pathlib, sys
from outlast.launch.history import NodeRecord, write_record
for index in range(40):
    record = NodeRecord("strike", "n", 1.0, evidence=("x" * 9000,), source=f"{sys.argv[2]}-{index}")
    write_record(pathlib.Path(sys.argv[1]), record)
"""
    folder = tmp_path / "new/history"
    writers = [subprocess.Popen([sys.executable, "-c", code, folder, name]) for name in "abc"]
    while any(writer.poll() is None for writer in writers):
        assert read_records(folder)[1] == []
    assert len({record.source for record in read_records(folder)[0]}) == 120


def test_bad_files_are_named_and_the_rest_is_read(tmp_path):
    good = NodeRecord("exclude", "gpu-7.site", 5.0, "gpu_hardware", ("Xid 79",), seconds="forever")
    write_record(tmp_path, good)
    bad = [
        b'{"kind": "str',
        b'{"kind": "strike", "node": "n", "time": 1, "version": 2}',
        b'{"kind": "exclude", "node": "n; true", "time": 1}',
        b'{"kind": "exclude", "node": "n", "time": 1e300}',
        b'{"kind": "exclude", "node": "n", "time": 1, "source": "\xff"}',
    ]
    for index, content in enumerate(bad):
        (tmp_path / f"bad{index}.json").write_bytes(content)
    records, skipped = read_records(tmp_path)
    assert records == [good]
    assert [f"bad{index}.json" in line for index, line in enumerate(skipped)] == [True] * len(bad)


def test_a_record_that_could_not_be_read_back_is_not_written(tmp_path):
    with pytest.raises(ValueError, match="not a valid record"):
        write_record(tmp_path, NodeRecord("strike", "../n", 1.0))
    assert not list(tmp_path.iterdir())


def test_the_default_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("OUTLAST_HISTORY", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", "relative")
    assert default_history_folder() == tmp_path / ".local/state/outlast/nodes"
    monkeypatch.setenv("XDG_STATE_HOME", "/state")
    assert str(default_history_folder()) == "/state/outlast/nodes"
    monkeypatch.setenv("OUTLAST_HISTORY", "~/team")
    assert default_history_folder() == tmp_path / "team"
