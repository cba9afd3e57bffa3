"""The folders that a run's containers can see."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..checkpoint.stored import is_checkpoint
from ..errors import UserError
from ..pretrained.copies import Copy
from ..settings import Settings
from ..settings.data import BYTES

FORWARDED = re.compile("(NCCL|TORCH|PYTORCH|NVTE|GLOO|UCX|FI)_")
"""The job's variables that win over the image's."""

# The host's folders in these would hide the image's own programs and libraries.
_SYSTEM = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr")


def mounts(settings: Settings, script: Sequence[str]) -> list[str]:
    """Gives the containers' mounts. Each folder that the settings name appears at its own path."""
    named = [settings.data.tokenizer, settings.model.init_from, settings.data.cache, *script[:1]]
    paths = [Path(text) for text in named if text and Path(text).is_absolute()]
    # Later jobs have the same mounts, and would not start once the source's run had pruned it.
    source = Copy.of_source(Path(settings.run.dir)).origin
    paths = [path for path in paths if not (str(path) == source and is_checkpoint(path))]
    paths += [Path(path) for path in settings.data.all_paths if path[0] == "/"]
    folders = {Path(settings.run.dir), Path.cwd(), *map(_folder_of, paths)}
    folders |= {*filter(None, [hub_cache(settings)]), *_site_files(settings)}
    folders |= {folder.resolve() for folder in folders}
    folders.discard(Path("/"))
    outermost = sorted(str(each) for each in folders if not folders.intersection(each.parents))
    for folder in outermost:
        if "," in folder or ":" in folder:
            raise UserError(f"{folder} cannot be mounted in a container: it has a comma or colon")
    return [
        each if ":" in each else f"{each}:{each}" for each in (*outermost, *settings.slurm.mounts)
    ]


def hub_cache(settings: Settings) -> Path | None:
    """Gives Hugging Face's cache, if there is one and the settings name something on its hub."""
    from huggingface_hub import constants

    names = settings.data.tokenizer, settings.model.init_from
    named = any(name and name != BYTES and not Path(name).is_absolute() for name in names)
    cache = Path(constants.HF_HUB_CACHE).absolute()
    return cache if named and cache.is_dir() else None


def _site_files(settings: Settings) -> set[Path]:
    """Gives what health checks and forwarded variables name, if it exists, as Pyxis requires."""
    values = (Path(value) for name, value in os.environ.items() if FORWARDED.match(name))
    found = {path for path in values if path.is_absolute() and os.path.isfile(path)}  # noqa: PTH113
    for path in map(Path, filter(None, (settings.health.script, settings.health.kernel_log))):
        if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises where it may not look)
            # A script may call others beside it, and a log is replaced when it is rotated.
            found.add(path if any(map(path.is_relative_to, _SYSTEM)) else path.parent)
    return found


def require_mounted(settings: Settings, paths: Sequence[str]) -> None:
    """Refuses new data that the run's containers cannot see, since no mount can be added later."""
    if settings.slurm.image is None:
        return
    seen = [Path(each.split(":")[1]) for each in mounts(settings, ())]
    for folder in (_folder_of(Path(path)) for path in paths if Path(path).is_absolute()):
        if not any(map(folder.is_relative_to, seen)):
            raise UserError(
                f"data.paths: the run's containers do not mount {folder}. Add it to slurm.mounts "
                "first, for which a live run must be stopped and submitted again."
            )


def _folder_of(path: Path) -> Path:
    """Gives the nearest existing folder of a file, a prefix or a pattern."""
    return next(each for each in (path, *path.parents) if each.is_dir())
