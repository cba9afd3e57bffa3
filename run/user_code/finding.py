"""Finds the user's own modules that a script or a class needs, by reading and never running."""

import ast
import hashlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from .references import Reference, module_name

_INSTALLED = {"site-packages", "dist-packages"}


class Module(NamedTuple):
    """A module's file and its text. A package with no `__init__.py` has a folder, and no text."""

    path: Path
    text: bytes | None


class UsersModules:
    """The modules that `import` statements reach from some starting points, by name.

    Only Python files are taken, and only from the folder of the starting point. So data, and
    whatever is installed, are not.
    """

    def __init__(self, script: Sequence[str] = (), classes: Sequence[str] = ()) -> None:
        """`script` is a workload's command, and `classes` are references from the settings."""
        self.found: dict[str, Module] = {}
        self._unread: list[tuple[bytes, str, Path]] = []
        if script and script[0] == "-m":
            self._add_named(f"{script[1]}.__main__", Path.cwd())
        elif script and (file := Path(script[0])).is_file():
            folder = file.absolute().parent if not file.is_symlink() else file.resolve().parent
            self._unread.append((_read(file), "", folder))
        for reference in map(Reference.parse, classes):
            if reference.file:
                text = _read(reference.file)
                self.found[module_name(reference.file)] = Module(reference.file, text)
                self._unread.append((text, "", reference.file.parent))
            else:
                self._add_named(reference.source)
        while self._unread:
            text, package, folder = self._unread.pop()
            for name in _imports(text, package):
                self._add(name, folder)

    def software(self) -> dict[str, str]:
        """Gives their hash as the journal records it, unless there are none."""
        texts = sorted(module.text for module in self.found.values() if module.text is not None)
        hashes = b"".join(hashlib.sha256(text).digest() for text in texts)
        return {"modules": hashlib.sha256(hashes).hexdigest()[:12]} if texts else {}

    def _add_named(self, name: str, first: Path | None = None) -> None:
        """Adds a module that the user has named, from `first` or from wherever Python finds it."""
        top = name.partition(".")[0]
        path = (first and _locate(top, first)) or locate_importable(top)
        if path and not _INSTALLED & set(path.parts) and top not in sys.stdlib_module_names:
            self._add(name, path.parents[1] if path.name == "__init__.py" else path.parent)

    def _add(self, name: str, root: Path) -> None:
        """Adds a module and the packages above it, as far as they lie in `root`."""
        parts, folder = name.split("."), root
        if parts[0] in ("outlast", "__main__", *sys.builtin_module_names):
            return
        for count, part in enumerate(parts, 1):
            if (path := _locate(part, folder)) is None:
                return
            so_far, is_package = ".".join(parts[:count]), path.stem == "__init__" or path.is_dir()
            if (known := self.found.get(so_far)) is None:
                text = None if path.is_dir() else _read(path)
                self.found[so_far] = Module(path, text)
                package = so_far if is_package else so_far.rpartition(".")[0]
                self._unread.append((text or b"", package, root))
            elif known.text is not None and not known.path.samefile(path):
                raise UserError(f"both {known.path} and {path} are imported as {so_far}")
            if not is_package:
                return
            folder /= part


def locate_importable(top: str) -> Path | None:
    """Gives the file or folder from which this process would import a top-level module."""
    spec = importlib.util.find_spec(top)
    places = [spec.origin] if spec and spec.origin else spec and spec.submodule_search_locations
    return Path(next(iter(places))) if places else None


def _locate(name: str, folder: Path) -> Path | None:
    """Gives a module's Python file in this folder, or the folder of a package that has none."""
    spec = PathFinder.find_spec(name, [str(folder)])
    if spec and spec.origin:
        return Path(spec.origin) if spec.origin.endswith(".py") else None
    return folder / name if spec else None


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None


def _imports(text: bytes, package: str) -> Iterator[str]:
    """Gives the full name of whatever a module of `package` may import, also inside functions."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # Python will say so, if the module is ever imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.split(".") if package else []
            if node.level <= len(above):
                base = above[: len(above) - node.level + 1] if node.level else []
                base += [node.module] if node.module else []
                yield from (".".join([*base, alias.name]) for alias in node.names)
