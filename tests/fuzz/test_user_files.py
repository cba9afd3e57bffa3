"""Whatever a user's file holds, it is read, or refused in a few words."""

import bz2
import gzip
import io
import json
import lzma
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from outlast.launch.diagnosis import classify, diagnose, read_logs
from outlast.launch.health.inspection import inspect_dcgm_file
from outlast.launch.topology.formats import read_topology
from outlast.launch.topology.hostlist import compress, expand
from outlast.run.errors import UserError
from outlast.run.settings import Settings, load_settings
from outlast.run.settings.explain import all_fields
from outlast.run.settings.yaml_text import parse_yaml
from outlast.train.prepare.readers import ReadOptions, read_blocks
from support.fuzzing import ODD_VALUES, damage_bytes, damage_json, damage_tree, fuzz
from support.stored_settings import dump_settings

LAUNCH = Path(__file__).parents[1] / "launch"
YAML_JUNK = [
    *(
        b"&a ",
        b"*a ",
        b"<<: ",
        b"? ",
        b"- ",
        b"---\n",
        b"extends: ",
        b"%YAML 9.9\n",
        b'"\\U7fffffff"',
    ),
    *(b"!!%s " % tag for tag in (b"binary", b"set", b"int", b"float", b"timestamp", b"omap")),
]
CONFIG = b"""\
run: {dir: runs/a, seed: 7}
data:
  paths: [{weight: 0.7, path: [a, b]}, 0.3, c]
optimizer: &a
  lr: 3e-4
slurm: {time: "4:00:00", options: [--constraint=h100]}
faults:
  - {kind: kill, step: 5, rank: 0}
"""
COMPRESSORS = [
    gzip.compress,
    bz2.compress,
    zstandard.compress,
    lambda content: lzma.compress(content, preset=0),
    lambda content: content.decode(errors="replace").encode("utf-16"),
]


@pytest.fixture
def write(tmp_path):
    def write(content, name="file"):
        (tmp_path / name).unlink(missing_ok=True)  # ext4 flushes a file that is overwritten
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


def samples(pattern):
    return [path.read_bytes() for path in sorted(LAUNCH.glob(pattern))]


def check_storable(settings):
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


def test_a_settings_file(write):
    tree = parse_yaml(CONFIG, "")

    def attempt(draw):
        if draw.random() < 0.6:
            content = damage_bytes(draw, CONFIG, YAML_JUNK)
        else:
            content = json.dumps(damage_tree(draw, tree)).encode()
        check_storable(load_settings(str(write(content))))

    fuzz(100, attempt, UserError)


def test_overrides(write):
    # A source of weights would be looked for on the Hugging Face hub.
    keys = [key for key, _ in all_fields() if key != "model.init_from"]
    defaults = str(write(b"version: 1"))

    def attempt(draw):
        override = f"{draw.choice(keys)}={json.dumps(draw.choice(ODD_VALUES))}".encode()
        if draw.random() < 0.3:
            override = damage_bytes(draw, override, YAML_JUNK)
        settings = load_settings(defaults, [override.decode(errors="surrogateescape")])
        check_storable(settings)
        if draw.random() < 0.1:
            assert load_settings(str(write(dump_settings(settings).encode(), "copy"))) == settings

    fuzz(200, attempt, UserError)


def test_a_host_list():
    def attempt(draw):
        text = damage_bytes(draw, b"gpu[08-10,3],login,r[1-2]n[1,3]-ib").decode(errors="replace")
        names = expand(text)
        assert expand(compress(names)) == names

    fuzz(500, attempt, UserError)


def test_a_topology(write):
    files = samples("topology/cases/*/[st]*")

    def attempt(draw):
        content = damage_bytes(draw, draw.choice(files), [b"Nodes=", *YAML_JUNK])
        assert not any("[" in host for host in read_topology(write(content)).group_names())

    fuzz(400, attempt, UserError)


def test_logs(write):
    lines = [line for log in samples("diagnosis/cases/*/*.log") for line in log.splitlines()]

    def attempt(draw):
        logs = [
            b"\n".join(damage_bytes(draw, line) for line in draw.sample(lines, 12)) for _ in "ab"
        ]
        classify(logs[0].decode(errors="replace"))
        if draw.random() < 0.2:
            logs[1] = damage_bytes(draw, draw.choice(COMPRESSORS)(logs[1]))
        clues, _ = read_logs([write(logs[0], "job.log"), write(logs[1], "dmesg-gpu-002.log")])
        verdict = diagnose(clues)
        assert verdict.evidence or verdict.cause == "none"
        assert not verdict.nodes or verdict.cause in ("gpu_hardware", "interconnect", "node_lost")
        return verdict.cause

    fuzz(100, attempt)


def test_a_dcgm_report(write):
    reports = samples("health/dcgm/*/diag.json")
    fuzz(200, lambda d: inspect_dcgm_file(write(damage_json(d, d.choice(reports)))), UserError)


def test_a_corpus(write):
    record, table = b'{"id": [1], "text": "caf\\u00e9\\n"}', io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": ["one", "two"]}), table)

    def attempt(draw):
        name = draw.choice(["a.jsonl", "a.txt", "a", "a.parquet"])
        content = b"\n".join([record, damage_json(draw, record), record])
        if name == "a.parquet":
            content = damage_bytes(draw, table.getvalue())
        elif draw.random() < 0.5:
            content = damage_bytes(draw, draw.choice(COMPRESSORS)(content))
        reading = ReadOptions(text_unit=draw.choice(["file", "paragraph", "line"]))
        for block, _ in read_blocks(write(content, name), reading):
            documents = block()
            "".join(documents.texts).encode()  # the tokenizer takes only valid Unicode
            assert all(len(problem) < 1000 for problem in documents.problems)

    fuzz(400, attempt, UserError)
