"""Node history: records that outlive runs, and each node's standing as they add up."""

from .folder import default_history_folder, read_records, write_record
from .records import NodeRecord
from .standing import Exclusions, Standing, excluded_nodes, standings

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
