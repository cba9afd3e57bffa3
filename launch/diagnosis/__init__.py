"""From log lines to a verdict: `reader` finds clues with `rules`, and `judge` weighs them."""

from .advice import advice_for, verify_command
from .judge import Diagnosis, Reading, classify, diagnose
from .reader import read_logs

__all__ = [
    "Diagnosis",
    "Reading",
    "advice_for",
    "classify",
    "diagnose",
    "read_logs",
    "verify_command",
]
