import glob
from pathlib import Path

import pytest

from outlast.run.errors import CannotList
from outlast.run.system.globbing import matching, matching_in
from outlast.run.system.outages import is_an_outage
from support.run_without_ranks import storage as storage

FILES = ["a.idx", "a-1.idx", ".b.idx", "d/c.idx", "d/e/f.idx", "d/.g/h.idx", "[x]/i.idx", "d/j.bin"]


@pytest.fixture
def folder(tmp_path):
    for path in (tmp_path / name for name in FILES):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (tmp_path / "link").symlink_to("d/e")
    (tmp_path / "dangling.idx").symlink_to("nowhere")
    return tmp_path


@pytest.mark.parametrize(
    "pattern",
    ["*.idx", ".*", "**/*.idx", "d/**", "*/*.???", "[[]x]/*", "a.idx", "a.idx/*", "no/*", "no"],
)
def test_it_finds_what_the_standard_glob_does(folder, pattern, monkeypatch):
    monkeypatch.chdir(folder)
    for each in (pattern, f"{folder}/{pattern}"):
        found = glob.glob(each, recursive=True)  # noqa: PTH207
        assert matching(each) == sorted(map(Path, found), key=str)


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(folder, storage):
    storage.fail("listdir", "scandir", part="e")
    with pytest.raises(CannotList, match="d/e: Input/output error") as raised:
        matching_in(folder, "**/*.idx")
    assert is_an_outage(raised.value)
