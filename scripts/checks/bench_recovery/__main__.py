import os
import sys
import tempfile
from pathlib import Path

from . import hangs, restart, saving, strategies, supervision

PARTS = {
    module.__name__.rpartition(".")[2]: module
    for module in (restart, saving, supervision, hangs, strategies)
}

chosen = sys.argv[1:] or list(PARTS)
if unknown := set(chosen) - PARTS.keys():
    sys.exit(f"no such part: {', '.join(unknown)}. The parts are {', '.join(PARTS)}.")
print(f"Measured on {len(os.sched_getaffinity(0))} CPU cores with gloo: no NCCL start-up is in it.")
met = []
for name in chosen:
    print(f"\n## {name}\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="outlast-bench-") as folder:
        met.append(PARTS[name].measure(Path(folder)))
sys.exit(0 if all(met) else 1)
