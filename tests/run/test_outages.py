"""A real full disk: a small tmpfs in a mount namespace of the test's own."""

import subprocess
import sys

import pytest

ON_A_FULL_DISK = """
import contextlib, sys
from pathlib import Path
from outlast.run import opening
from outlast.run.errors import UserError
from outlast.run.journal.reading import epochs
from outlast.run.settings import load_settings

disk = Path(sys.argv[1])

def open_and_close(*overrides):
    settings = load_settings("toy", [f"run.dir={disk / 'run'}", *overrides])
    opening.open_run(settings, lambda event: None, ["train.py"])[0].close()

open_and_close()
with contextlib.suppress(OSError):
    (disk / "filler").write_bytes(bytes(5_000_000))
try:
    open_and_close("watchdog.storage_seconds=0.01")
except UserError as error:
    print(error)
opening.say = lambda text: (print(text), (disk / "filler").unlink())
open_and_close()
print(epochs(disk / "run/journal"))
"""


@pytest.mark.slow
def test_a_resumed_run_waits_for_room_but_not_for_ever(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("namespaces are not allowed here")
    mounted = ["sh", "-c", 'mount -t tmpfs -o size=4m full "$0" && exec "$@"', tmp_path]
    command = [*private, *mounted, sys.executable, "-c", ON_A_FULL_DISK, tmp_path]
    *_, refusal, warning, epochs = subprocess.check_output(command, text=True).splitlines()
    assert refusal.startswith("run.dir=") and "No space left on device" in refusal
    assert "No space left on device. Waiting up to" in warning
    assert epochs == "[1, 2]"
