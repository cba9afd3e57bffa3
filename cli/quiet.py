import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_megatrons_warnings() -> Iterator[None]:
    """On import it lists the GPU libraries that it misses, none of which reading data needs.

    Transformer Engine is hidden from it, since a broken one would make the import fail.
    """
    from ..train.engine import hide_engine

    hide_engine()
    logging.getLogger("megatron").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        yield
