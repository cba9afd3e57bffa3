"""A run's copies of its tokenizer and of the configs of `model.init_from`.

An export is made from them, perhaps months after the originals were changed or deleted.
"""

import secrets
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..system.files import sync_folder, write_atomically

_ORIGIN = "copy-of.txt"


@dataclass(frozen=True)
class Copy:
    folder: Path

    @classmethod
    def of_tokenizer(cls, run_dir: Path) -> "Copy":
        return cls(run_dir / "tokenizer")

    @classmethod
    def of_source(cls, run_dir: Path) -> "Copy":
        return cls(run_dir / "init_from")

    @property
    def origin(self) -> str | None:
        """The name or path that was copied. None if the folder is missing, or is not a copy."""
        try:
            text = (self.folder / _ORIGIN).read_text(errors="surrogateescape").removesuffix("\n")
        except (FileNotFoundError, NotADirectoryError):
            return None
        return str(self.folder.parent / text) if text.startswith("./") else text

    def replace(self, origin: str, files: Mapping[str, Path]) -> None:
        """Writes the copy, whole or not at all. A folder that is the user's own is left alone."""
        is_foreign = self.folder.exists() and self.origin is None
        if is_foreign or Path(origin).resolve().is_relative_to(self.folder.resolve()):
            return
        if Path(origin).is_relative_to(self.folder.parent):  # it moves with the run
            origin = f"./{Path(origin).relative_to(self.folder.parent)}"
        draft = self.folder.with_name(f".{self.folder.name}.{secrets.token_hex(4)}.partial")
        try:
            draft.mkdir(parents=True)
            for name, file in files.items():
                (draft / name).parent.mkdir(exist_ok=True)
                write_atomically(draft / name, file.read_bytes())
            write_atomically(draft / _ORIGIN, f"{origin}\n".encode(errors="surrogateescape"))
            shutil.rmtree(self.folder, ignore_errors=True)
            draft.rename(self.folder)
            sync_folder(self.folder.parent)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
