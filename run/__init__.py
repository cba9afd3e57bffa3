"""What a run is: its settings, arithmetic, directory, journal and checkpoint format."""

import time

IMPORTED_AT = time.monotonic()
"""When Outlast began to run in this process."""
