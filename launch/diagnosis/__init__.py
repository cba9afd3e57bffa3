"""Explains why a job failed, from its logs.

`reader` and `scanner` turn log files into clues, by the patterns in `rules`. `timeline`, `places`
and `evidence` order the clues and tie them to ranks and hosts. `explanations` then picks the
strongest cause that they support, and `diagnoser` gives the result.

It decides as follows:

1. It ignores errors that were followed by more steps, and those after the order to stop.
2. It prefers hardware evidence, then a named fault, an exception, a signal, a network error and a
   timeout. A closed connection is never a cause.
3. A kernel message counts from the last step until five minutes after the failure. `system.py` has
   the exceptions.
4. It excludes a node only on hardware evidence that proves which node it was. It names none if
   three or more fail alike. It names two only if Slurm declared them lost, or if the job had other
   nodes and the fault is not in the network.

After 50,000 repeated error lines, it skips lines that differ only in unimportant numbers. The list
of collateral ranks may then be incomplete.
"""

from .advice import advice_for, verify_command
from .diagnoser import Diagnosis, RankError, classify, diagnose
from .reader import read_logs

__all__ = [
    "Diagnosis",
    "RankError",
    "advice_for",
    "classify",
    "diagnose",
    "read_logs",
    "verify_command",
]
