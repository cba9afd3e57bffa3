"""Runs `slurm.setup` in a job whose batch script `outlast submit` did not write."""

import os
import sys
from collections.abc import Sequence

from ...run.errors import UserError
from ...run.system import linux

_STATUS = "OUTLAST_SETUP_STATUS"
# However the commands end, the shell becomes this program again, in the folder where it began.
_BEFORE = """\
exec {descriptor}<&-
outlast_command=("$@") outlast_folder=$PWD
set --
trap 'export {status}=$?; cd "$outlast_folder"; exec "${{outlast_command[@]}}"' EXIT
set -e
"""


def run_setup(commands: Sequence[str]) -> None:
    """Starts this program again, from a shell that has run the commands. Returns only in that one.

    So their variables, limits and umask all hold. The shell reads them from memory, since they
    may hold tokens, and others can read a command line.
    """
    status = os.environ.pop(_STATUS, None)
    if status is None and commands:
        descriptor = linux.memfd_create("slurm.setup")
        script = _BEFORE.format(descriptor=descriptor, status=_STATUS) + "\n".join(commands)
        os.write(descriptor, f"{script}\n".encode())
        os.set_inheritable(descriptor, True)
        sys.stdout.flush()
        again = [sys.executable, *sys.orig_argv[1:]]
        os.execvp("bash", ["bash", f"/proc/self/fd/{descriptor}", *again])
    if status not in (None, "0"):
        raise UserError(f"slurm.setup ended with status {status}")
