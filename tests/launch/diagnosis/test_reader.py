import bz2
import gzip
import json
import lzma
from pathlib import Path

import pytest
import zstandard

from outlast.launch.diagnosis import diagnose, read_logs, reader, scanner
from outlast.launch.diagnosis.rules import RULES
from outlast.run.errors import UserError

CASES = Path(__file__).parent / "cases"
LOG = (CASES / "cuda-oom-one-rank-peers-louder/job.log").read_bytes()
OOM_LINE = 15
DISGUISES = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lambda log: lzma.compress(log, preset=0),
    "zstd": zstandard.compress,
    "cr": lambda log: log.replace(b"\n", b"\r"),
    "progress bars": lambda log: log.replace(b"\n", b"\n0: [rank0]: 7%|#  |\r"),
    "no-break spaces": lambda log: log.decode().replace(" ", "\xa0").encode(),
    "docker": lambda log: b"".join(
        json.dumps({"log": line, "time": "2026-03-14T00:00:00.1Z"}).encode() + b"\n"
        for line in log.decode().splitlines(True)
    ),
    "crlf": lambda log: log.replace(b"\n", b"\r\n"),
    "bom": lambda log: log.decode().encode("utf-8-sig"),
    "utf-16": lambda log: log.decode().encode("utf-16"),
    "colour": lambda log: log.replace(b"out of", b"\x1b[1;31mout\x1b[0m of"),
    "bad bytes": lambda log: log.replace(b"\n", b" \xff\xfe\x00\n"),
    "an enormous line": lambda log: b"x" * 9_000_000 + log,
    "no last newline": lambda log: log[: log.index(b" Tried")],
}


def answer(path):
    verdict = diagnose(read_logs([path])[0])
    return verdict.cause, verdict.rank, verdict.evidence[0].split(": ")[0]


@pytest.mark.parametrize("disguise", DISGUISES)
def test_reads_through(disguise, tmp_path):
    (log := tmp_path / "job").write_bytes(DISGUISES[disguise](LOG))
    assert answer(log) == ("gpu_oom", 30, f"{log}:{OOM_LINE}")


def test_a_bar_that_is_redrawn_after_a_death_is_one_step(tmp_path):
    (log := tmp_path / "job").write_bytes(
        b"[rank1]: ValueError: no\n" + b"\rstep 7 loss 2.0" * 3 + b"\n"
    )
    assert answer(log) == ("user_error", 1, f"{log}:1")


def test_lines_are_counted_across_blocks(tmp_path):
    (log := tmp_path / "job").write_bytes(b"step 1 loss 2.0\nchatter\n" * 400_000 + LOG)
    assert answer(log) == ("gpu_oom", 30, f"{log}:{800_000 + OOM_LINE}")


def test_an_error_inside_an_enormous_line_is_found_and_quoted_briefly(tmp_path):
    padding = b"x" * (reader.BLOCK_BYTES - 8)
    (log := tmp_path / "job").write_bytes(padding + b" CUDA out of memory " + padding * 2)
    [evidence] = diagnose(read_logs([log])[0]).evidence
    assert "CUDA out of memory" in evidence and len(evidence) < 1000


def test_a_flood_keeps_memory_bounded_and_does_not_hide_the_culprit(tmp_path, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_CLUES", 100)
    monkeypatch.setattr(scanner, "FLOOD_REPEATS", 10)
    distinct = b"".join(b"[rank%d]: Broken pipe\n" % rank for rank in range(100, 1000))
    (log := tmp_path / "job").write_bytes(b"ncclRemoteError: x\n" * 1000 + LOG + distinct)
    assert len(read_logs([log])[0]) <= 100
    assert answer(log) == ("gpu_oom", 30, f"{log}:{1000 + OOM_LINE}")


@pytest.mark.parametrize(
    ("repeated", "different", "cause"),
    [
        ("Error: Stale file handle", "OSError: Read-only file system", "storage"),
        ("NVRM: Xid (PCI:0:1): 63, x", "NVRM: Xid (PCI:0:1): 79, x", "gpu_hardware"),
        ("worker-0 exited with code 1", "worker-0 exited with code 139", "crash"),
    ],
)
def test_a_flood_hides_no_other_error_of_its_rule(
    repeated, different, cause, tmp_path, monkeypatch
):
    monkeypatch.setattr(scanner, "FLOOD_REPEATS", 10)
    flood = f"[rank1]: {repeated}\n" * 500
    (log := tmp_path / "job").write_text(f"{flood}[rank2]: {different}\n{flood}")
    clues = read_logs([log])[0]
    assert (501, f"[rank2]: {different}") in [(clue.line, clue.text) for clue in clues]
    assert diagnose(clues).cause == cause


def test_a_gzip_file_cut_short_is_used_with_a_warning(tmp_path):
    (log := tmp_path / "job.gz").write_bytes(gzip.compress(LOG)[:-20])
    clues, [warning] = read_logs([log])
    assert str(log) in warning and diagnose(clues).cause == "gpu_oom"


def test_nothing_to_read_is_an_error(tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        read_logs([tmp_path / "missing"])
    with pytest.raises(UserError, match="no log files"):
        read_logs([tmp_path])
    (tmp_path / "logs.zip").write_bytes(b"PK\x03\x04")
    with pytest.raises(UserError, match="unpack"):
        read_logs([tmp_path])


def test_rules_have_distinct_names():
    assert len({rule.name for rule in RULES}) == len(RULES)
