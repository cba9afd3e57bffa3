"""Commands on the emulated GPU."""

import subprocess
from pathlib import Path

from support.runs import PATIENCE

SCRIPT = Path(__file__).parents[2] / "scripts" / "emulate-gpu"
PROGRAMS = Path(__file__).with_name("on_gpu")


def emulated(*options):
    """What goes before the command."""
    return [str(SCRIPT), *map(str, options)]


def run_emulated(*arguments, status=0, **options):
    ended = subprocess.run(
        emulated(*arguments), capture_output=True, text=True, timeout=PATIENCE, **options
    )
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended
