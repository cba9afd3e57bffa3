from pathlib import Path
from typing import get_args

import msgspec
import pytest

from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_events

STORED = Path(__file__).parents[2] / "stored/version-1/run/journal"


def test_the_stored_journal_says_which_stops_were_asked_for():
    assert not any(b'"asked"' in path.read_bytes() for path in STORED.glob("*/events.jsonl"))
    finished, stopped = ("finished", False), ("stopped", True)
    ends = [(e.state, e.asked) for e in read_events(STORED) if isinstance(e, ev.Ended)]
    assert ends == [finished, stopped, stopped, finished, stopped]


@pytest.mark.parametrize(
    ("fields", "asked"),
    [
        ({"state": "stopped", "reason": "as asked, while it was queued"}, True),
        ({"state": "stopped", "reason": "the job was cancelled"}, False),
        ({"state": "failed", "reason": "as asked"}, False),
        ({"state": "stopped", "reason": "as asked", "asked": False}, False),
        ({"state": "stopped", "reason": "in other words", "asked": True}, True),
    ],
)
def test_the_reason_decides_only_where_the_field_is_missing(fields, asked):
    assert msgspec.convert({"event": "ended", **fields}, ev.Ended).asked is asked


def test_every_event_is_described():
    assert [kind.__name__ for kind in get_args(ev.AnyEvent) if not kind.__doc__] == []
