import random

import msgspec
import pytest

from outlast.run.errors import UserError
from outlast.run.journal import events as ev
from outlast.run.journal import reading
from outlast.run.journal.reading import Follower, Overtaken, read_events, read_tail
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


def test_every_way_of_reading_skips_an_overlong_line(tmp_path, segments, monkeypatch):
    monkeypatch.setattr(reading, "MAX_JSON_BYTES", 10_000)
    journal, padded = tmp_path / "run/journal", b'"step":15,' + b" " * 25_000
    segments[1].write_bytes(segments[1].read_bytes().replace(b'"step":15,', padded))
    for events in (read_events(journal), Follower(journal).news(), read_tail(journal, 10**6)):
        steps = [event.step for event in events if isinstance(event, ev.Step) and event.step > 9]
        assert steps == [step for step in range(10, 21) if step != 15]


def test_a_follower_reads_on_beyond_one_batch(tmp_path, segments, monkeypatch):
    monkeypatch.setattr(reading, "_BATCH_LINES", 3)
    journal = tmp_path / "run/journal"
    assert list(Follower(journal).news()) == list(read_events(journal))


def test_the_tail_has_only_whole_lines_and_costs_no_warning(tmp_path, segments, capsys):
    journal = tmp_path / "run/journal"
    last_three = sum(map(len, segments[1].read_bytes().splitlines(keepends=True)[-3:]))
    grow(journal, segments[1], unfinished := STALE[:-1])
    assert read_tail(journal, last_three + len(unfinished) + 5) == list(read_events(journal))[-3:]
    assert read_tail(tmp_path / "no journal", 1000) == []
    assert capsys.readouterr().err == ""
