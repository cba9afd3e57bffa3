"""What log lines mean. The first rule that matches a line claims it: specific before general.

These named groups have a meaning of their own: `rank`, `host` and `task` say whom the line is
about; `peer` is the other end of a connection; `culprit` is a rank that the line accuses.

To add a rule, put a row in one of the tables, above any more general row that matches its line:

    Rule("gpfs quota", Role.FAULT, "storage", r"mmfs: .*quota exceeded", "Ask for more quota.")

`clues.py` explains the roles. A pattern must be valid in both Python and RE2. Then add a folder
with the logs and an `expected.json` under tests/launch/diagnosis/cases/.
"""

from .launchers import MPI, OTHER_LAUNCHERS, RAY, SLURM, TORCHRUN, UNEXPLAINED
from .ranks import (
    FABRIC,
    FINAL_OUTPUT,
    GPU,
    HOST_AND_STORAGE,
    LOGGED,
    NETWORK,
    NUMERICS,
    PROGRESS,
    PYTHON,
    RAISED,
    ROUTINE,
    TRAINING,
)
from .system import CONTROLLER, KERNEL, LAST_LINE

__all__ = ["FINAL_OUTPUT", "LAST_LINE", "LOGGED", "PROGRESS", "RAISED", "ROUTINE", "RULES"]

_LAUNCHERS = [*SLURM, *TORCHRUN, *MPI, *RAY, *OTHER_LAUNCHERS]
# The fabric precedes storage, because its libraries borrow the wording of file errors.
_RANKS = [*TRAINING, *NUMERICS, *GPU, *FABRIC, *HOST_AND_STORAGE, *NETWORK, *PYTHON]
RULES = [*KERNEL, *CONTROLLER, *_LAUNCHERS, *_RANKS, *UNEXPLAINED]
