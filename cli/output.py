"""What a command prints, and what it keeps from being printed."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ..run.text import printable_lines


def echo(text: str) -> None:
    """Prints text that may quote a user or another program, with control characters escaped."""
    print(printable_lines(text), flush=True)


@contextmanager
def without_megatrons_warnings() -> Iterator[None]:
    """Lets Megatron be imported quietly, by a command that only reads data.

    It would list the GPU libraries that it misses, none of which reading data needs. Transformer
    Engine is hidden from it, since a broken one would make the import fail.
    """
    from ..train.engine import hide_engine

    hide_engine()
    for library in ("megatron", "torch.utils.cpp_extension"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        yield
