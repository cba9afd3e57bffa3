import json
import time

import pytest

from outlast.launch.history import NodeRecord, write_record
from support.in_process import outlast


@pytest.fixture
def nodes(tmp_path):
    def run(*arguments, status=0):
        done = outlast("nodes", "--history", tmp_path, *arguments, status=status)
        return done.stderr if status else done.stdout

    return run


def test_excluding_listing_and_forgiving(nodes, tmp_path):
    assert nodes("exclude-list") == "\n"
    write_record(tmp_path, NodeRecord("strike", "c", time.time(), "hang", ("rank 3 \x1b[2Jslept",)))
    (tmp_path / "damaged.json").write_text("{")
    nodes("exclude", "b,a", "--reason", "fans")
    nodes("exclude", "d", "--days", "2")
    assert nodes("exclude-list") == "a,b,d\n"
    shown = nodes()
    assert "a: excluded until forgiven (1 offence)" in shown
    assert "rank 3 \\x1b[2Jslept" in shown
    nodes("forgive", "a")
    document = json.loads(nodes("--json"))
    a, b, c, d = document["nodes"]
    assert document["exclude"] == ["b", "d"]
    assert (a["state"], c["state"]) == ("good", "struck")
    assert (b["until"], b["records"][0]["evidence"]) == (None, ["fans"])
    assert d["until"] == d["records"][0]["time"] + 2 * 86_400


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["exclude"], "name the nodes"),
        (["exclude", "a", "../b"], "not a node's name"),
        (["exclude", "a", "--days", "inf"], "--days"),
        (["forgive", "typo"], "nothing is on record for typo"),
        (["exclude", "a", "--history", __file__], "cannot use the history"),
    ],
)
def test_bad_input_changes_nothing(nodes, tmp_path, arguments, message):
    assert message in nodes(*arguments, status=2)
    assert not list(tmp_path.iterdir())


def test_takes_slurms_host_lists(nodes):
    nodes("exclude", "gpu[09-10],x")
    assert nodes("exclude-list") == "gpu09,gpu10,x\n"
