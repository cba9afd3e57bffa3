import random

import msgspec
import pytest

from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.journal.reading import Follower, Overtaken, read_events
from support.scripted_run import ScriptedRun, settings_for

STALE = msgspec.json.encode(ev.Step(1, 99, 9.0, 1.0)) + b"\n"


@pytest.fixture
def segments(tmp_path):
    settings = settings_for(tmp_path / "run")
    ScriptedRun(settings).launch().train(9).save().end("queued")
    ScriptedRun(settings).launch(9, "disk").train(20).end()
    return sorted(tmp_path.glob("run/journal/*/events.jsonl"))


def grow(journal, segment, content):
    path = journal / segment.parent.name / segment.name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(content)


@pytest.mark.parametrize("seed", range(3))
def test_each_event_is_given_once_however_the_bytes_arrive(tmp_path, segments, seed):
    dice, follower, seen = random.Random(seed), Follower(tmp_path / "copy"), []
    for segment in segments:
        rest = segment.read_bytes()
        while rest:
            size = dice.randint(1, 400)
            grow(tmp_path / "copy", segment, rest[:size])
            rest = rest[size:]
            seen += follower.news()
    assert seen == list(read_events(tmp_path / "run/journal"))


def test_what_follows_a_cut_is_void(tmp_path, segments):
    expected = list(read_events(tmp_path / "run/journal"))
    grow(tmp_path / "run/journal", segments[0], STALE)
    assert list(Follower(tmp_path / "run/journal").news()) == expected


def test_a_follower_that_has_read_beyond_a_later_cut_says_so(tmp_path, segments):
    follower = Follower(tmp_path / "copy")
    grow(tmp_path / "copy", segments[0], segments[0].read_bytes() + STALE)
    assert list(follower.news())[-1].step == 99
    grow(tmp_path / "copy", segments[1], segments[1].read_bytes())
    with pytest.raises(Overtaken):
        list(follower.news())


def test_a_damaged_line_costs_only_itself(tmp_path, segments, capsys):
    whole = len(list(read_events(tmp_path / "run/journal")))
    segments[1].write_bytes(segments[1].read_bytes().replace(b'"step":15,', b"\0" * 10))
    assert len(list(Follower(tmp_path / "run/journal").news())) == whole - 1
    assert "skipping" in capsys.readouterr().err


def test_a_newer_format_is_refused(tmp_path, segments):
    segments[1].write_text('{"event":"started","version":99}\n')
    with pytest.raises(UserError, match="upgrade Outlast"):
        list(Follower(tmp_path / "run/journal").news())
