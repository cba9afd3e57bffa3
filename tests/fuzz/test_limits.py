"""Input past each limit in docs/limits.md. Where that takes megabytes, the limit is lowered."""

import bz2
import gzip
import lzma
import re
from pathlib import Path

import pytest
import zstandard

from outlast.launch.diagnosis import diagnose, places, read_logs, scanner
from outlast.launch.history import NodeRecord, read_records, write_record
from outlast.launch.topology import hostlist
from outlast.launch.topology.formats import read_topology
from outlast.run.errors import UserError
from outlast.run.journal import events, reading
from outlast.run.journal.state import RunState
from outlast.run.link import framing
from outlast.run.schedule.resuming import check_schedule
from outlast.run.schedule.values import with_values
from outlast.run.settings import data, fields, load_settings, loading, yaml_text
from outlast.run.settings.rules import CEILINGS, MAX_SECONDS
from outlast.run.system import compression, small_files
from outlast.train.prepare import streams
from outlast.train.prepare.readers import ReadOptions, read_blocks
from support.journals import running

PAGE = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()


@pytest.fixture
def write(tmp_path):
    def write(content, name="file"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


LIMITS = {
    "Bytes of a settings file": small_files.MAX_TEXT_BYTES,
    "Values in a YAML file": yaml_text.MAX_VALUES,
    "Levels of nesting": yaml_text.MAX_DEPTH,
    "Files in a chain": loading.MAX_FILES,
    "Paths in `data.paths`": data.MAX_PATHS,
    "Any number": fields.LARGEST,
    "Any setting that ends in `_seconds`": MAX_SECONDS,
    "Names in a host list": hostlist.MOST_NAMES,
    "Characters in a host's name": hostlist.LONGEST_NAME,
    "Bytes in a line of a corpus": streams.MAX_LINE_BYTES,
    "Times that a compressed corpus": compression.MAX_EXPANSION,
    "Bytes that may come out": compression.ANY_EXPANSION_BYTES,
    "Clues kept from logs": scanner.MAX_CLUES,
    "Names taken from all the host and task lists": places.MAX_LISTED_NAMES,
    "Bytes in a message": framing.MAX_MESSAGE_BYTES,
    "Bytes in a journal's line": small_files.MAX_JSON_BYTES,
    "A step, a time, or a count": events.LARGEST,
}
"""The code's value for each row of the page, in order, by the words that the row begins with."""


def test_the_page_gives_the_codes_values():
    rows = re.findall(r"^\| ([^`|][^|]*) \| ([\d,]+) \|$", PAGE, re.MULTILINE)
    for (text, value), (words, limit) in zip(rows, LIMITS.items(), strict=True):
        assert (text[: len(words)], value) == (words, f"{limit:,}")
    ceilings = re.findall(r"^\| `([\w.]+)` \| ([\d,]+) \|$", PAGE, re.MULTILINE)
    assert ceilings == [(key, f"{most:,}") for key, most in CEILINGS.items()]


def aliases(first, form):
    lines = (f"a{n + 1}: &a{n + 1} {form % (f'*a{n}, ' * 30)}\n" for n in range(4))
    return f"a0: &a0 {first}\n{''.join(lines)}"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[" * 50 + "\n" + "[" * 100_000, "nested more than 16"),
        ("a: &a [*a]", "nested more than 16"),
        (aliases("x", "[%s]"), "more than 100,000 values"),
        (aliases("{x: 1}", "{<<: [%s]}"), "more than 100,000 values"),
        (aliases("x" * 1000, "[%s]"), "more than 4,000,000 characters"),
        ("data:\n  paths: " + "1 a " * 10_001, "at most 10,000 paths"),
        ("".join(f"key{n}: 1\n" for n in range(25)), "And 5 more"),
    ],
    ids=["deep", "endless", "aliases", "merges", "long aliases", "paths", "mistakes"],
)
def test_a_settings_file(write, content, words):
    with pytest.raises(UserError, match=words):
        load_settings(str(write(content)))


def test_yaml_is_not_read_beyond_its_limit(monkeypatch):
    monkeypatch.setattr(yaml_text, "MAX_VALUES", 10)
    with pytest.raises(UserError, match="more than 10 values"):
        yaml_text.parse_yaml("- 1\n" * 20 + "] broken", "file")


@pytest.mark.parametrize("read", [read_topology, lambda path: load_settings(str(path))])
def test_a_file_that_is_read_whole(write, read):
    with (path := write("")).open("wb") as file:
        file.truncate(10**11)
    with pytest.raises(UserError, match="over 4,000,000 bytes"):
        read(path)


def test_a_chain_of_extends(write):
    files = [write(f"extends: {n - 1}" if n else "version: 1", str(n)) for n in range(17)]
    load_settings(str(files[15]))
    with pytest.raises(UserError, match="over 16 files"):
        load_settings(str(files[16]))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        *((f"{key}={most + 1}", f"at most {most:,}") for key, most in CEILINGS.items()),
        ("checkpoint.keep_steps=[1e13]", "at most 1,000,000,000,000"),
        ("recovery.mttf_hours=1e-320", "between 0 and 1e-30"),
        ("watchdog.hang_seconds=1e9", "at most 1,000,000"),
        ("run.dir=" + "x" * 256, "short enough for a path"),
        ("a." * 2000 + "a=1", "is not key=value"),
    ],
    ids=lambda value: value[:24],
)
def test_an_absurd_value(override, words):
    with pytest.raises(UserError, match=words):
        load_settings("toy", [override])


def test_a_line_of_a_corpus(write, monkeypatch):
    monkeypatch.setattr(streams, "MAX_LINE_BYTES", 200_000)
    line = '{"text": "%s"}\n' % ("x" * 150_000)
    assert list(read_blocks(write(line * 5), ReadOptions()))
    with pytest.raises(UserError, match="a line has over 200,000 bytes"):
        list(read_blocks(write(line.strip() * 5), ReadOptions()))


@pytest.mark.parametrize("module", [gzip, bz2, lzma, zstandard], ids=lambda module: module.__name__)
def test_a_decompression_bomb(write, monkeypatch, module):
    monkeypatch.setattr(compression, "ANY_EXPANSION_BYTES", 100_000)
    monkeypatch.setattr(compression, "MAX_EXPANSION", 100)
    bomb = write(module.compress(b"CUDA out of memory\n" + b"x" * 1_000_000), "a.txt")
    with pytest.raises(UserError, match="expands over 100 times"):
        list(read_blocks(bomb, ReadOptions()))
    assert "expands over 100 times" in read_logs([bomb, write("", "other")])[1][0]


def test_the_lists_in_a_log(write, monkeypatch):
    monkeypatch.setattr(places, "MAX_LISTED_NAMES", 25)
    log = write("".join(f"srun: error: Node failure on {rack}[0-9]\n" for rack in "abc"))
    assert diagnose(read_logs([log])[0]).advice.startswith("20 nodes were lost")


def test_a_line_of_the_journal(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reading, "MAX_JSON_BYTES", 10_000)
    story = running().train(2)
    journal, (segment,) = story.write(tmp_path) / "journal", story.segments()
    overlong = segment.replace(b'"step":1,', b'"step":1,' + b" " * 25_000)
    (journal / "0001" / reading.SEGMENT).write_bytes(overlong)
    assert list(reading.read_events(journal)) == story.events[:-2] + story.events[-1:]
    assert "skipping" in capsys.readouterr().err


def test_a_nodes_record(tmp_path, monkeypatch):
    monkeypatch.setattr(small_files, "MAX_JSON_BYTES", 1000)
    write_record(tmp_path, NodeRecord("strike", "n", 1.0, evidence=("x" * 1000,)))
    records, [skipped] = read_records(tmp_path)
    assert not records and "over 1,000 bytes" in skipped


def test_a_change_to_a_running_run():
    with pytest.raises(UserError, match="at most 1,000,000"):
        with_values(load_settings("toy"), {"train.global_batch": 10**9})


def test_settings_in_a_journal_that_this_version_does_not_know():
    story = running().train(1)
    story.events[0].settings["train"]["novelty"] = 1
    with pytest.raises(UserError, match=r"newer Outlast:\ntrain\.novelty"):
        check_schedule(RunState.of(story.events), story.settings, "", [])
