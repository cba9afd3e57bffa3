"""Stands in for a disk that is full, or for a file server that gives errors."""

import errno
import io
import os
from pathlib import Path

CALLS = ("open", "stat", "listdir", "scandir", "rename", "replace")


class Storage:
    """Fails chosen calls on paths below `root` that have a chosen part, until it is mended."""

    def __init__(self, monkeypatch, root):
        self._root = root
        self.mend()
        for name in CALLS:
            module = io if name == "open" else os
            monkeypatch.setattr(module, name, self._guard(name, getattr(module, name)))
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # no power is cut here

    def fill(self):
        self._calls, self._part, self._number = ("write",), "checkpoints", errno.ENOSPC

    def fail(self, *calls, part="checkpoints"):
        self._calls, self._part, self._number = calls, part, errno.EIO

    def mend(self):
        self._calls = ()

    @property
    def is_broken(self):
        return bool(self._calls)

    def _is_affected(self, path):
        is_ours = isinstance(path, str | Path) and Path(path).is_relative_to(self._root)
        return is_ours and self._part in Path(path).relative_to(self._root).parts

    def _guard(self, name, call):
        def guarded(*arguments, **options):
            path = arguments[0] if arguments else None
            writes = name == "open" and "w" in (*arguments, options.get("mode", "r"))[1]
            is_chosen = name in self._calls or (writes and "write" in self._calls)
            if is_chosen and self._is_affected(path):
                raise OSError(self._number, os.strerror(self._number), str(path))
            return call(*arguments, **options)

        return guarded
