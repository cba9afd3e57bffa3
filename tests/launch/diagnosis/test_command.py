import json
import os
from pathlib import Path

import msgspec

from outlast.run.journal.events import VERSION, Ended, Incident, Started
from outlast.run.journal.reading import SEGMENT, epoch_folder
from outlast.run.system.processes import ProcessId
from support.in_process import outlast

CASE = Path(__file__).parent / "cases/xid79-one-gpu-peers-louder"


def test_explains_a_folder_as_json_and_files_as_text():
    answer = json.loads(outlast("diagnose", CASE, "--json").stdout)
    assert (answer["nodes"], answer["rank"], answer["collateral"]) == (["gpu-003"], 20, [11, 27])
    text = outlast("diagnose", *CASE.glob("*.log")).stdout
    assert all(part in text for part in (answer["verify"], answer["advice"], *answer["evidence"]))


def test_a_missing_path_is_bad_usage(tmp_path):
    result = outlast("diagnose", tmp_path / "missing", "--json", status=2)
    assert result.stdout == ""
    assert "does not exist" in result.stderr


def test_a_run_is_explained_by_its_last_incident(tmp_path):
    segment = epoch_folder(tmp_path / "journal", 1) / SEGMENT
    segment.parent.mkdir(parents=True)
    events = [Started(VERSION, {}, ProcessId.current(), {}, "", [])]

    def answer():
        segment.write_bytes(msgspec.json.Encoder().encode_lines(events))
        return json.loads(outlast("diagnose", tmp_path, "--json").stdout)

    assert answer()["cause"] == "none"
    events.append(Incident(1, 5, 0.0, "crash", 0, "node0", [], "restart", ["first"], "wait"))
    events.append(Incident(2, 9, 0.0, "hang", 3, "node1", ["node1"], "swap", ["second"], "look"))
    last = answer()
    assert (last["cause"], last["rank"], last["nodes"]) == ("hang", 3, ["node1"])
    assert last["evidence"] == ["second"] and "node1" in last["verify"]

    events += [events[0], Ended("failed", "step 9 was not saved")]
    assert (answer()["cause"], answer()["evidence"]) == ("crash", ["step 9 was not saved"])
    events += [events[0], Ended("failed", "data.train does not exist", bad_input=True)]
    assert answer()["cause"] == "user_error"


def test_a_run_whose_supervisor_died_has_failed(tmp_path):
    segment = epoch_folder(tmp_path / "journal", 1) / SEGMENT
    segment.parent.mkdir(parents=True)
    started = Started(VERSION, {}, ProcessId.current(), {}, "", [])
    segment.write_bytes(msgspec.json.Encoder().encode_lines([started]))
    os.utime(segment.parent, (0, 0))  # long ago, and it has no pulse
    answer = json.loads(outlast("diagnose", tmp_path, "--json").stdout)
    assert (answer["cause"], answer["known"]) == ("crash", False)
