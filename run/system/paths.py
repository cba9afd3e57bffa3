"""Paths as users write them."""

import re
from pathlib import Path

_PATH_MAX, _NAME_MAX = 4096, 255
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*:/")


def absolute(path: str) -> str:
    """Expands `~` and makes the path absolute.

    For what cannot be a path, it raises ValueError with a rule that begins with "should".
    """
    if not path or "\0" in path:
        raise ValueError("should be a path")
    if _URL.match(path):  # as a path, s3://bucket/x would be a new folder named `s3:`
        raise ValueError("should be on a mounted file system, not a URL")
    try:
        full = Path(path).expanduser().absolute()
    except RuntimeError:
        raise ValueError("should name a home folder that exists") from None
    if len(bytes(full)) >= _PATH_MAX or any(len(p) > _NAME_MAX for p in bytes(full).split(b"/")):
        raise ValueError("should be short enough for a path")
    return str(full)
