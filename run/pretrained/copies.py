"""A run's copies of its tokenizer and of `model.init_from`.

An export is made from them, perhaps months after the originals were changed or deleted.
"""

import contextlib
import secrets
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..settings import Settings
from ..settings.data import BYTES
from ..settings.loading import checked, read_layers, run_dir_of, section_of
from ..settings.stored import Tree
from ..system.files import is_folder, is_there, link_or_copy, sync_folder, write_atomically
from ..system.paths import absolute

_ORIGIN = "copy-of.txt"


@dataclass(frozen=True)
class Copy:
    """A folder in a run's directory that holds copied files, and says where they came from."""

    folder: Path

    @classmethod
    def of_tokenizer(cls, run_dir: Path) -> "Copy":
        return cls(run_dir / "tokenizer")

    @classmethod
    def of_source(cls, run_dir: Path) -> "Copy":
        return cls(run_dir / "init_from")

    @classmethod
    def of_weights(cls, run_dir: Path) -> "Copy":
        """The whole of a source that is a checkpoint, until the run has a sound one of its own."""
        return cls(run_dir / "initial_checkpoint")

    @property
    def origin(self) -> str | None:
        """The name or path that was copied. None if the folder is missing, or is not a copy."""
        try:
            text = (self.folder / _ORIGIN).read_text(errors="surrogateescape").removesuffix("\n")
        except (FileNotFoundError, NotADirectoryError):
            return None
        return str(self.folder.parent / text) if text.startswith("./") else text

    def replace(
        self, origin: str, files: Mapping[str, Path | bytes], *, link: bool = False
    ) -> None:
        """Writes the copy, whole or not at all. A folder that is the user's own is left alone.

        With `link` it shares the files, which must then be ones that are never written again.
        """
        is_foreign = is_there(self.folder) and self.origin is None
        if is_foreign or Path(origin).resolve().is_relative_to(self.folder.resolve()):
            return
        if Path(origin).is_relative_to(self.folder.parent):  # it moves with the run
            origin = f"./{Path(origin).relative_to(self.folder.parent)}"
        draft = self._hidden()
        try:
            draft.mkdir(parents=True)
            for name, file in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(file, bytes):
                    write_atomically(draft / name, file)
                elif link:
                    link_or_copy(file, draft / name)
                else:
                    write_atomically(draft / name, file.read_bytes())
            write_atomically(draft / _ORIGIN, f"{origin}\n".encode(errors="surrogateescape"))
            shutil.rmtree(self.folder, ignore_errors=True)
            draft.rename(self.folder)
            sync_folder(self.folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def remove(self) -> None:
        """Removes the copy, and any part of one that a killed process has left."""
        if self.origin is not None:
            self.folder.rename(self._hidden())
        for left in self.folder.parent.glob(f".{self.folder.name}.*.partial"):
            shutil.rmtree(left, ignore_errors=True)

    def _hidden(self) -> Path:
        return self.folder.with_name(f".{self.folder.name}.{secrets.token_hex(4)}.partial")


def load_stored_settings(path: Path) -> Settings:
    """Loads the settings that a run or a submission has stored. It never uses the network.

    They spell out the model's shape and its tokenizer, so `model.init_from` is not consulted.
    """
    return checked(with_copied_tokenizer(*read_layers(str(path))))


def with_copied_tokenizer(tree: Tree, layers: Sequence[Tree]) -> Tree:
    """Points `data.tokenizer` at the run's copy of it, if the original has been deleted.

    `layers` made the tree. A fork's layers also name the run that it comes from, whose copy serves.
    """
    data, source = tree.get("data", {}), section_of(tree, "model").get("init_from")
    if not isinstance(data, dict):
        return tree
    run_dirs = filter(None, map(run_dir_of, [tree, *layers]))
    with contextlib.suppress(ValueError, OSError):  # the check of all settings explains it
        path = absolute(str(data.get("tokenizer", BYTES)))
        for copy in map(Copy.of_tokenizer, run_dirs if is_gone(path) else []):
            # Version 0.1.0 copied only the source's tokenizer, and did not record its origin.
            if (copy.origin or source) == path and is_folder(copy.folder):
                return tree | {"data": data | {"tokenizer": str(copy.folder)}}
    return tree


def readable_tokenizer(settings: Settings) -> str:
    """Gives `data.tokenizer`, or the run's copy if that was deleted after the settings were loaded.

    A supervisor's settings and the journal's are as old as the job, and a checkpoint that served as
    `model.init_from` may have been pruned since.
    """
    name, copy = settings.data.tokenizer, Copy.of_tokenizer(Path(settings.run.dir))
    return str(copy.folder) if is_gone(name) and copy.origin == name else name


def readable_source(source: str, run_dir: str | Path) -> str:
    """Gives the run's copy of the checkpoint `source` if it has one, and otherwise `source`."""
    copy = Copy.of_weights(Path(run_dir))
    return str(copy.folder) if copy.origin == source else source


def is_gone(source: str) -> bool:
    """Whether `source` is a path, and not a name on the hub, at which there is nothing."""
    return Path(source).is_absolute() and not is_there(Path(source))
