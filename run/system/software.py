"""Which code trains a run. The journal records it, so that a bend in a curve can be traced."""

import contextlib
import functools
import hashlib
import platform
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

PACKAGES = ("cli", "configs", "examples", "launch", "report", "run", "slurm", "train")
"""Outlast's own, which lie side by side in `CODE`."""
CODE = Path(__file__).parents[2]

_LIBRARIES = ("torch", "megatron-core", "transformer-engine", "triton", "numpy", "tokenizers")


@functools.cache
def rank_software() -> dict[str, str]:
    """Gives the hash of Outlast's source and the libraries' versions, as first seen here."""
    return {"code": _own_code()} | _installed()


def supervisor_software(script: Sequence[str], *, in_image: bool) -> dict[str, str]:
    """Gives the versions that a supervisor can see. An image's are the ranks' to report."""
    return source_hashes(script) | ({} if in_image else _installed())


def source_hashes(script: Sequence[str]) -> dict[str, str]:
    """Gives the hashes of Outlast's source, and of a user's script, as their files are now."""
    found = {"code": _own_code()}
    if script and Path(script[0]).is_file():
        found["script"] = _digest([Path(script[0])])
    return found


def describe_changes(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """Gives a sentence that names each version that has changed, or None if none has."""
    changes = [
        f"{name} was {before[name]} and is now {version}"
        for name, version in now.items()
        if before.get(name, version) != version
    ]
    return f"the software has changed: {', '.join(changes)}" if changes else None


def _own_code() -> str:
    files = (file for name in PACKAGES for file in sorted((CODE / name).rglob("*")))
    return _digest(file for file in files if file.suffix in (".py", ".html", ".css"))


def _installed() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("outlast", *_LIBRARIES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def _digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:12]
