"""The commands, which only parse, call and print. A command's docstring is its help."""

# First, since a run's clock starts as this is imported, and the other imports are part of start-up.
from .. import run as _run  # noqa: F401
