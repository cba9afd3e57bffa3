"""Explains why a job failed, from its logs.

`reader` and `scanner` turn log files into clues, by the patterns in `rules`. `timeline`, `places`
and `evidence` order the clues and tie them to ranks and hosts. `explanations` then picks the
strongest cause that they support, and `diagnoser` gives the result.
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
