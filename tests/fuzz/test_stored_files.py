"""Whatever a disk does to Outlast's own files, they are read, skipped or called damaged."""

import json
import struct

import msgspec

from outlast.launch.history import NodeRecord, read_records, standings
from outlast.run.checkpoint.folder import CheckpointFolder
from outlast.run.checkpoint.snapshot import Damaged, Header
from outlast.run.errors import UserError
from outlast.run.journal.pulse import PULSE, Pulse, live_owner
from outlast.run.journal.reading import SEGMENT, read_events, read_state
from outlast.run.journal.state import FOLD, Fold, RunState
from support.fuzzing import damage_bytes, damage_json, fuzz
from support.journals import GONE, running
from support.snapshots import snapshot_bytes


def replace(path, content):
    path.unlink(missing_ok=True)  # ext4 flushes a file that is overwritten
    path.write_bytes(content)


def short_story():
    story = running().train(2).fail(nodes=["node1"]).launch().restore(1).train(2).end()
    story.events[0].settings = {"run": {"seed": 1}}
    return story


def test_a_damaged_line_of_the_journal_costs_only_itself(tmp_path):
    story = short_story()
    journal, lines = story.write(tmp_path) / "journal", bytes(story.segments()[0]).splitlines()

    def attempt(draw):
        at = draw.choice([0, draw.randrange(len(lines))])
        damaged = [*lines[:at], damage_json(draw, lines[at]), *lines[at + 1 :], b""]
        replace(journal / "0001" / SEGMENT, b"\n".join(damaged))
        events = list(read_events(journal))
        assert all(event in events for event in story.events[:at] + story.events[at + 1 :])
        assert read_state(journal) == RunState.of(events)

    fuzz(300, attempt, UserError)


def test_a_fold(tmp_path):
    story = short_story()
    journal = story.write(tmp_path) / "journal"
    offset = sum(map(len, story.segments()[0].splitlines(keepends=True)[:-1]))
    fold = msgspec.json.encode(Fold(offset, RunState.of(story.events[:-1])))

    def attempt(draw):
        replace(journal / "0001" / FOLD, damage_json(draw, fold))
        return read_state(journal) == RunState.of(story.events)

    fuzz(300, attempt)


def test_a_pulse(tmp_path):
    journal = short_story().write(tmp_path) / "journal"
    pulse = msgspec.json.encode(Pulse(GONE, 0.0, False, {0: (1, "training")}))

    def attempt(draw):
        replace(journal / "0001" / PULSE, damage_json(draw, pulse))
        return live_owner(journal, 1)

    fuzz(200, attempt)


def test_node_history(tmp_path):
    good = NodeRecord("strike", "n1", 5.0, "crash", ("why",), seconds=60.0)
    (tmp_path / "good.json").write_bytes(content := msgspec.json.encode(good))

    def attempt(draw):
        replace(tmp_path / "other.json", damage_json(draw, content))
        records, skipped = read_records(tmp_path)
        assert good in records and len(records) + len(skipped) == 2
        return standings(records, 10.0)["n1"].state

    fuzz(300, attempt)


def test_a_snapshots_header():
    text = Header.parse(snapshot_bytes(1)).encoded[8:].strip()

    def attempt(draw):
        fields = json.loads(text)
        index = damage_json(draw, fields["__metadata__"]["outlast"].encode())
        fields["__metadata__"]["outlast"] = index.decode(errors="replace")
        damaged = draw.choice([damage_json(draw, text), json.dumps(fields).encode()])
        content = struct.pack("<Q", len(damaged)) + damaged
        header = Header.parse(damage_bytes(draw, content) if draw.random() < 0.2 else content)
        assert isinstance(header.size, int)

    fuzz(400, attempt, (Damaged, UserError))


def test_a_checkpoint_that_passes_is_the_one_that_was_committed(tmp_path):
    checkpoints = CheckpointFolder(tmp_path)
    for rank in range(2):
        checkpoints.write_shard(1, 5, rank, snapshot_bytes(5, rank, 2))
    checkpoints.commit(1, 5)
    files = {path: path.read_bytes() for path in sorted(checkpoints.path(5).iterdir())}
    indexes = checkpoints.open(5).verify()

    def attempt(draw):
        path, content = draw.choice(list(files.items()))
        if draw.random() < 0.9:
            replace(path, (damage_json if path.suffix == ".json" else damage_bytes)(draw, content))
        try:
            assert checkpoints.open(5).verify() == indexes
            assert path.suffix == ".json" or path.read_bytes() == content
        finally:
            replace(path, content)

    fuzz(300, attempt, (Damaged, UserError))
