"""The ledger: accounts for every second, step and node in a run's journal.

`Ledger` interprets the events. Each other module keeps one of its accounts.
"""

from .ledger import Ledger, read_ledger

__all__ = ["Ledger", "read_ledger"]
