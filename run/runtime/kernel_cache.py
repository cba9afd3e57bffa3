"""A node's folder of compiled kernels, and the archives that carry it to other nodes.

The folder is on the node itself, because the compilers lock and replace files, which is unsafe
between NFS clients. Ranks run what it holds, so nobody but the user may write to it or an archive.
"""

import contextlib
import hashlib
import itertools
import os
import stat
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from ..settings import Settings
from ..system.files import replacing, write_atomically

FOLDER = "OUTLAST_KERNEL_CACHE"
_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "CUDA_CACHE_PATH": "cuda",
}
_UNFINISHED = (".", "tmp.")


def variables(settings: Settings) -> dict[str, str]:
    """Makes this node's folder, and gives the variables that point the compilers at it."""
    stem = Path(tempfile.gettempdir(), f"outlast-kernels-{os.getuid()}-{shape_key(settings)}")
    for number in itertools.count():
        folder = Path(f"{stem}-{number}")
        try:
            # If even a new folder is not private, none would be, and the ranks will report it.
            is_new = not os.path.lexists(folder)
            if claim(folder) or is_new:
                break
        except OSError:
            break  # a full disk, which the ranks will meet too, and can report
    return {FOLDER: str(folder)} | {name: str(folder / part) for name, part in _CACHES.items()}


def shape_key(settings: Settings) -> str:
    """Gives a short hash of the shapes that kernels are compiled for.

    It only keeps other models' kernels out of a run's archives: the compilers have their own keys.
    """
    model, train, parallel = settings.model, settings.train, settings.parallel
    widths = model.hidden, model.ffn, model.heads, model.kv_heads, model.head_size, model.vocab
    shares = train.seq_len, train.micro_batch, parallel.tensor, parallel.context
    return hashlib.sha256(repr((widths, shares)).encode()).hexdigest()[:8]


def claim(folder: Path) -> bool:
    """Makes a folder that only this user can enter. False if something else has its name."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir(0o700)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or not _is_ours_alone(found):
        return False
    folder.chmod(0o700)
    return True


def pack(folder: Path, archive: Path) -> None:
    """Writes the archive, unless a sound one already has all that the folder has."""
    names = set(_finished_files(folder))
    with contextlib.suppress(OSError, zipfile.BadZipFile), _opened(archive) as packed:
        if names <= set(packed.namelist()) and packed.testzip() is None:
            return
    archive.parent.mkdir(parents=True, exist_ok=True)
    with replacing(archive) as file:
        os.fchmod(file.fileno(), 0o600)
        with zipfile.ZipFile(file, "w") as packed:
            packed.comment = bytes(folder)
            for name in sorted(names):
                with contextlib.suppress(FileNotFoundError):  # a compiler's scratch file
                    packed.writestr(name, (folder / name).read_bytes())


def unpack(archive: Path, folder: Path) -> None:
    """Adds the files that the folder lacks, each of them whole. Ranks may do so side by side."""
    with _opened(archive) as packed:
        missing = {name: packed.read(name) for name in packed.namelist() if _lacks(folder, name)}
        origin = packed.comment
    for name, content in missing.items():
        path = folder / name
        if path.name.startswith("__grp__"):  # Triton's list of a kernel's files, by whole paths
            content = content.replace(origin, bytes(folder))
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content, durable=False)


def _lacks(folder: Path, name: str) -> bool:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise zipfile.BadZipFile(f"{name} lies outside the cache")
    return not (folder / name).exists()


def _finished_files(folder: Path) -> Iterator[str]:
    """Lists the folder's files, but for locks and those that a compiler is still writing."""
    for parent, folders, files in folder.walk():
        folders[:] = [name for name in folders if not name.startswith(_UNFINISHED)]
        for name in files:
            if not name.startswith(_UNFINISHED) and not name.endswith(".lock"):
                yield str((parent / name).relative_to(folder))


@contextlib.contextmanager
def _opened(archive: Path) -> Iterator[zipfile.ZipFile]:
    """Opens an archive, unless another user could have written it."""
    with archive.open("rb") as file:
        if not _is_ours_alone(os.fstat(file.fileno())):
            raise PermissionError(f"another user could have written {archive}")
        with zipfile.ZipFile(file) as packed:
            yield packed


def _is_ours_alone(found: os.stat_result) -> bool:
    return found.st_uid == os.getuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
