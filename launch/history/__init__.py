"""What is known of each node, across runs: immutable records, and a pure fold over them."""

from .exclusions import Exclusions
from .folder import default_history_folder, read_records, write_record
from .records import NodeRecord
from .standing import Standing, excluded_nodes, standings

__all__ = [
    "Exclusions",
    "NodeRecord",
    "Standing",
    "default_history_folder",
    "excluded_nodes",
    "read_records",
    "standings",
    "write_record",
]
