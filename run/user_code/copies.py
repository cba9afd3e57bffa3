"""Frozen copies of a user's modules, and the import hook that makes ranks run them."""

import importlib.util
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

import msgspec

from ..system.files import write_atomically
from .finding import Module

COPIES = "OUTLAST_MODULE_COPIES"
"""The variable by which an agent tells its ranks where the copies are."""
_INDEX = "index.json"


class _Entry(msgspec.Struct):
    original: str
    copy: str | None
    """Its path among the copies. A package with no `__init__.py` has none."""


def write_copies(folder: Path, modules: Mapping[str, Module]) -> None:
    """Copies the modules into a new folder, each under its own full path.

    The copies are private, since code may hold a token.
    """
    index = {}
    folder.mkdir()
    for name, (path, text) in modules.items():
        index[name] = entry = _Entry(str(path), None)
        if text is not None:
            entry.copy = str(path.resolve().relative_to("/"))
            (folder / entry.copy).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / entry.copy, text, private=True)
    write_atomically(folder / _INDEX, msgspec.json.encode(index), private=True)


def copied_files(folder: Path) -> Iterator[tuple[str, Path]]:
    """Gives each file's original path, and its copy."""
    for entry in _read_index(folder).values():
        if entry.copy:
            yield entry.original, folder / entry.copy


def import_from_copies(folder: Path) -> None:
    """Makes this process run the copies in place of the originals, even if those are gone.

    Each module keeps its original `__file__`, so that it still finds the files beside it.
    """
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _CopyFinder(folder))


def _read_index(folder: Path) -> dict[str, _Entry]:
    return msgspec.json.decode((folder / _INDEX).read_bytes(), type=dict[str, _Entry])


class _CopyFinder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = _read_index(folder)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (entry := self._index.get(name)) is None:
            return None
        usual, original = PathFinder.find_spec(name, path), Path(entry.original)
        if entry.copy is None:
            package = ModuleSpec(name, None, is_package=True)
            package.submodule_search_locations = [entry.original]
            return usual or package
        if usual and usual.origin and original.exists() and not original.samefile(usual.origin):
            return usual  # another module of that name comes first on the path
        loader = _CopyLoader(name, entry.original, self._folder / entry.copy)
        return importlib.util.spec_from_file_location(name, entry.original, loader=loader)


class _CopyLoader(SourceFileLoader):
    def __init__(self, name: str, original: str, copy: Path) -> None:
        super().__init__(name, original)
        self._copy = copy

    def get_code(self, fullname: str) -> CodeType:
        """Compiles under the copy's name, so that a traceback shows the lines that ran."""
        return compile(self._copy.read_bytes(), self._copy, "exec", dont_inherit=True)
