"""Times `outlast diagnose` on generated logs.

Usage: scripts/bench-diagnose [MEGABYTES [KIND...]]
"""

import gzip
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

root = Path(__file__).parents[2]
megabytes = int(sys.argv[1]) if sys.argv[1:] else 1024
FAILURE = (
    root / "tests/launch/diagnosis/cases/cuda-oom-one-rank-peers-louder/job.log"
).read_bytes()
draw = random.Random(0)


def training(n):
    if n % 4:
        return (
            b"%d: gpu-%03d:41:42 [3] NCCL INFO AllReduce: opCount %x sendbuff 0x%x count 40960000"
            b" datatype 9 op 0 root 0 \xff\n" % (n % 128, n % 128, n, draw.getrandbits(44))
        )
    return (
        b"127: \x1b[32m [2026-03-14 00:04:01] iteration %8d/  900000\x1b[0m | elapsed time per"
        b" iteration (ms): 4138.1 | lm loss: %f | grad norm: 0.412 |\n" % (n, draw.random())
    )


def flood(n):
    return (
        b"%d: [rank%d]:[W314 00:04:31.1 TCPStore.cpp:125] [c10d] recvValue failed on SocketImpl"
        b"(fd=30): failed to recv, got 0 bytes\n" % (n % 1024 // 8, 32 + n % 1024)
    )


def tracebacks(n):
    lines = [
        b"Traceback (most recent call last):",
        *[b'  File "/env/lib/loader.py", line 212, in read', b"    return self.fetch(index)"] * 7,
        b"data.BadRecord: skipped",
    ]
    return b"[rank%d]: %s\n" % (32 + n // 16 % 1024, lines[n % 16]) if n % 4096 else training(0)


def run(*command):
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    output = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    return output, time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss


KINDS = {
    "training": (training, open),  # steps and NCCL chatter, with colour codes and bad bytes
    "gzip": (training, partial(gzip.open, compresslevel=1)),
    "flood": (flood, open),  # every line is an error
    "tracebacks": (tracebacks, open),  # every line is part of a handled traceback
    "one-line": (lambda n: b"%x " % draw.getrandbits(512), open),
}

print(f"{megabytes} MiB each. Targets for 1024 MiB: under 60 s and 300 MB.")
print(f"{'log':10}{'seconds':>9}{'CPU s':>8}{'peak MB':>9}{'CPU / (gzip -cdf | wc -l)':>28}")
for kind in sys.argv[2:] or KINDS:
    line, opener = KINDS[kind]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "job.log")
        piece = b"".join(map(line, range(16384)))
        with opener(log, "wb") as file:
            for _ in range(-(-(megabytes << 20) // len(piece))):
                file.write(piece)
            file.write(b"\n" + FAILURE)

        plain = run("sh", "-c", 'gzip -cdf "$0" | wc -l', log)[2]
        output, seconds, cpu, peak = run(
            Path(sys.executable).with_name("outlast"), "diagnose", log, "--json"
        )
    verdict = json.loads(output)
    if (verdict["cause"], verdict["rank"]) != ("gpu_oom", 30):
        sys.exit(f"{kind}: wrong answer: {verdict}")
    print(
        f"{kind:10}{seconds:9.1f}{cpu:8.1f}{peak * 1.024 / 1000:9.0f}{cpu / plain:28.1f}",
        flush=True,
    )
