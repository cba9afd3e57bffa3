"""A copy of Outlast's source that a test edits, as a user edits their checkout."""

import os
from pathlib import Path

from outlast.run.frozen import copy_code

_BEFORE_FORWARD = "        callbacks.before_forward(step, batch)\n"


class Checkout:
    def __init__(self, folder):
        self.folder = Path(folder)
        copy_code(self.folder)
        self.environment = os.environ | {"PYTHONPATH": str(self.folder)}
        self._originals = {}

    def edit(self, name, old, new):
        """Undoes every earlier edit, and makes this one."""
        for path, text in self._originals.items():
            path.write_text(text)
        path = self.folder / "outlast" / name
        text = self._originals.setdefault(path, path.read_text())
        assert text.count(old) == 1
        path.write_text(text.replace(old, new))

    def in_each_step(self, statement):
        self.edit("train/loop.py", _BEFORE_FORWARD, f"        {statement}\n{_BEFORE_FORWARD}")

    def on_import(self, statement):
        self.edit("train/loop.py", "import torch\n", f"import torch\n{statement}\n")
