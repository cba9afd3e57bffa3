"""How a setting names a user's class: `package.module:Class` or `path/file.py:Class`."""

import hashlib
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

from ..system.paths import absolute


class Reference(NamedTuple):
    """A class, and the module or file that has it."""

    source: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "Reference":
        """Raises ValueError, with a rule that begins with "should", for any other text."""
        source, _, name = text.rpartition(":")
        reference = cls(source, name)
        is_module = all(part.isidentifier() for part in source.split("."))
        if not (name.isidentifier() and (reference.file or is_module)):
            raise ValueError("should be `path/file.py:Class` or `package.module:Class`")
        return reference

    @property
    def file(self) -> Path | None:
        return Path(self.source) if self.source.endswith(".py") else None


def module_name(file: Path) -> str:
    """Gives the name under which a file is imported. By its own, `types.py` would hide a module."""
    return f"{file.stem.replace('.', '_')}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"


def absolute_reference(text: str) -> str:
    """Checks a reference's form, and makes its path absolute so that it holds in any folder."""
    reference = Reference.parse(text)
    return f"{absolute(reference.source)}:{reference.name}" if reference.file else text


ClassReference = Annotated[str, AfterValidator(absolute_reference)]
"""The type of a setting that names a class."""
