"""The commands: parse, call, print."""

# First, since a run's clock starts as this is imported, and the other imports are part of start-up.
from .. import run as _run  # noqa: F401
