"""Small shards whose tokens say where they came from, and settings that read them."""

import json
import struct
from pathlib import Path

import numpy as np

from outlast.run.data import load_tokenizer
from outlast.run.directory import RunDirectory
from outlast.run.journal.state import RunState
from outlast.run.pretrained.resolving import resolve_settings
from outlast.run.schedule.data import find_data
from outlast.train.prepare.job import PrepareJob


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def prepared(prefix, texts, tokenizer="bytes"):
    prefix.parent.mkdir(parents=True, exist_ok=True)
    source = write_jsonl(prefix.with_name(prefix.name + ".jsonl"), texts)
    PrepareJob([source], str(prefix), load_tokenizer(tokenizer), overwrite=True).run()
    return str(prefix)


def numbered(label, count):
    return [f"{label}{number} " * (1 + number % 7) for number in range(count)]


def documents(prefix):
    """A shard's documents as lists of tokens, read by the format's description alone."""
    index = Path(f"{prefix}.idx").read_bytes()
    code, count = struct.unpack_from("<BQ", index, 17)
    tokens = np.fromfile(f"{prefix}.bin", {4: "<i4", 8: "<u2"}[code])
    lengths = np.frombuffer(index, "<i4", count, 34)
    starts = np.frombuffer(index, "<i8", count, 34 + 4 * count) // tokens.itemsize
    return [tokens[start : start + n].tolist() for start, n in zip(starts, lengths, strict=True)]


def texts(prefix):
    """The documents of a shard that was tokenised by bytes."""
    found = documents(prefix)
    assert all(document[-1] == 256 for document in found)
    return [bytes(document[:-1]).decode() for document in found]


def recorded(settings, edits=()):
    """Records the files that are there now, as a run's first start does."""
    run = RunDirectory.of(settings)
    run.root.mkdir(parents=True, exist_ok=True)
    record = find_data(settings, RunState(edits=list(edits))).with_checksums(settings)
    record.write(run)
    return record


def data_settings(folder, paths, *overrides):
    given = [f"run.dir={folder / 'run'}", f"data.paths={json.dumps(paths)}"]
    return resolve_settings("toy", [*given, *overrides])
