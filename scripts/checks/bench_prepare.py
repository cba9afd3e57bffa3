"""Times `outlast prepare`, start to exit, against the encoding calls alone of tokenizers 0.2x.

Exits with 1 unless it is 12 times as fast, the tokens are identical, and ten times the input takes
no more memory.
"""

import argparse
import filecmp
import itertools
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from outlast.run.data import tokenizer_files
from outlast.run.data.shard import read_shard

SPEED_TARGET = 12
# Peak memory differs by a few percent between identical runs.
MEMORY_ALLOWANCE = 1.05
BASELINE = "tokenizers==0.23.3"
DOCUMENT_CHARACTERS = 6000

# encode_batch_fast is the quickest call in 0.2x: it uses every core and computes no offsets.
BASELINE_SCRIPT = """
import array, itertools, json, sys, time, tokenizers
tokenizer_file, corpus, output, typecode, end, *begin = sys.argv[1:]
tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
tokenizer.encode_special_tokens = True
wall = cpu = 0
with open(corpus, "rb") as lines, open(output, "wb") as tokens:
    for batch in itertools.batched(lines, 1024):
        texts = [json.loads(line)["text"] for line in batch]
        wall, cpu = wall - time.monotonic(), cpu - time.process_time()
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        wall, cpu = wall + time.monotonic(), cpu + time.process_time()
        for encoding in encodings:
            array.array(typecode, [*map(int, begin), *encoding.ids, int(end)]).tofile(tokens)
print(json.dumps([tokenizers.__version__, wall, cpu]))
"""


def installed_sources():
    """Real text that never repeats, which would flatter a tokenizer's cache."""
    seen = set()
    packages = Path(sysconfig.get_path("purelib"))
    for path in (path for kind in ("*.py", "*.h") for path in sorted(packages.rglob(kind))):
        text = path.read_text(errors="ignore")
        for start in range(0, len(text), DOCUMENT_CHARACTERS):
            document = text[start : start + DOCUMENT_CHARACTERS]
            if hash(document) not in seen:
                seen.add(hash(document))
                yield json.dumps({"text": document}).encode() + b"\n"


def write_corpus(path, lines, megabytes):
    with path.open("wb") as file:
        file.writelines(itertools.takewhile(lambda _: file.tell() < megabytes * 1e6, lines))


def run_prepare(corpus, tokenizer, prefix):
    """Wall seconds, CPU seconds and peak resident megabytes. One input makes one process."""
    command = [Path(sys.executable).with_name("outlast"), "prepare", corpus, "--overwrite"]
    started = time.monotonic()
    process = subprocess.Popen(
        [*command, "--tokenizer", tokenizer, "--output", prefix], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("outlast prepare failed")
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 976.6


def baseline_python(folder):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "--quiet", BASELINE], check=True)
    return folder / "bin/python"


def main(options, folder):
    whole, tenth, prefix = folder / "whole.jsonl", folder / "tenth.jsonl", str(folder / "ours")
    lines = options.corpus.open("rb") if options.corpus else installed_sources()
    write_corpus(whole, lines, options.megabytes)
    with whole.open("rb") as file, tenth.open("wb") as part:
        part.writelines(itertools.islice(file, 0, None, 10))
    tokenizer_file = tokenizer_files(options.tokenizer)["tokenizer.json"]
    python = options.baseline_python or baseline_python(folder / "baseline")

    def medians(corpus):
        runs = [run_prepare(corpus, options.tokenizer, prefix) for _ in range(3)]
        return [statistics.median(column) for column in zip(*runs, strict=True)]

    *_, tenth_memory = medians(tenth)
    wall, cpu, memory = medians(whole)
    shard = read_shard(prefix)
    typecode = "H" if shard.dtype == "<u2" else "i"
    arguments = [tokenizer_file, whole, folder / "theirs.bin", typecode, str(shard.closing_token)]
    arguments += map(str, shard.tokenizer.begin_of_text)
    version, their_wall, their_cpu = json.loads(
        subprocess.check_output([python, "-c", BASELINE_SCRIPT, *arguments])
    )
    identical = filecmp.cmp(f"{prefix}.bin", folder / "theirs.bin", shallow=False)

    print(
        f"Measured on {len(os.sched_getaffinity(0))} cores with {options.tokenizer}: "
        f"{whole.stat().st_size / 1e6:.0f} MB, {shard.tokens / 1e6:.1f}M tokens\n"
        f"tokenizers {version}, encoding only: {their_wall:.1f} s, {their_cpu:.1f} CPU-s\n"
        f"outlast prepare, file to file: {wall:.2f} s, {cpu:.2f} CPU-s (median of 3)\n"
        f"speed: {their_wall / wall:.1f}x (target {SPEED_TARGET}x); {their_cpu / cpu:.1f}x by CPU\n"
        f"tokens: {'identical' if identical else 'DIFFERENT'}\n"
        f"peak memory: {tenth_memory:.0f} MB for a tenth of the input, {memory:.0f} MB for all "
        f"({memory / tenth_memory:.2f}x, allowed {MEMORY_ALLOWANCE}x)"
    )
    is_fast = their_wall / wall >= SPEED_TARGET
    return identical and is_fast and memory <= MEMORY_ALLOWANCE * tenth_memory


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/bench-prepare", description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--corpus", type=Path, help="JSON Lines; else the packages' source")
    parser.add_argument("--megabytes", type=float, default=250, help="how much of it to use")
    parser.add_argument("--baseline-python", help=f"one that has {BASELINE}; else it is installed")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(parser.parse_args(), Path(scratch)) else 1)
