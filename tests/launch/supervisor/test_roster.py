import asyncio
import time

import pytest

from outlast.launch.history import Record, write_record
from outlast.run.journal import events as ev
from outlast.run.settings import load_settings
from support.supervising import supervising


def test_a_drained_spare_is_dropped_unless_most_nodes_are_draining(tmp_path):
    settings = load_settings("toy", [f"run.dir={tmp_path}", "cluster.nodes=2", "cluster.spares=2"])
    with supervising(settings, list("abcd")) as (_, roster, events):
        roster.begin(["a", "b"])

        def drain(nodes):
            roster.note_drained(dict.fromkeys(nodes, "firmware"), of=4)
            roster.drop_unfit_spares()
            return roster.spares, [node for node in roster.active if roster.findings[node]]

        assert drain("ac") == (["d"], ["a"])
        assert drain("abcd") == drain("abc") == (["c", "d"], [])
        assert drain("d") == (["c"], [])
    assert sum("nodes (firmware)" in e.text for e in events if isinstance(e, ev.Notice)) == 1
    assert not roster.exclusions().nodes


@pytest.mark.parametrize(("needed", "left_out"), [(2, {"a", "b"}), (4, {"b"})])
def test_a_node_that_was_only_lost_is_used_if_the_job_needs_it(tmp_path, needed, left_out):
    history = tmp_path / "history"
    write_record(history, Record("exclude", "a", time.time(), "node_lost"))
    write_record(history, Record("exclude", "b", time.time(), "gpu_hardware"))
    settings = load_settings("toy", [f"run.dir={tmp_path}", f"cluster.nodes={needed}"])
    with supervising(settings, list("abcd"), "a job", history) as (_, roster, _):
        asyncio.run(roster.recall())
        assert roster.excluded == left_out
