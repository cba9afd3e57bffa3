import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_megatrons_warnings() -> Iterator[None]:
    """On import it lists the GPU libraries that it misses, none of which reading data needs."""
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        yield
