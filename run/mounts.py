"""The folders that a run's containers can see."""

import os
from collections.abc import Sequence
from pathlib import Path

from .errors import UserError
from .settings import Settings


def mounts(settings: Settings, script: Sequence[str]) -> list[str]:
    """Each folder that the settings name appears at its own path."""
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HF_HOME")
    named = [settings.data.tokenizer, settings.model.init_from, settings.health.script]
    named += [settings.data.cache, *script[:1]]
    paths = [Path(text) for text in named if text and Path(text).is_absolute()]
    paths += [Path(path) for path in settings.data.all_paths if path[0] == "/"]
    folders = {Path(settings.run.dir), Path.cwd(), *map(_folder_of, paths)}
    if settings.model.init_from and not Path(settings.model.init_from).is_absolute():
        folders.add(Path(hub or "~/.cache/huggingface").expanduser())
    folders |= {folder.resolve() for folder in folders}
    folders.discard(Path("/"))
    outermost = sorted(str(each) for each in folders if not folders.intersection(each.parents))
    for folder in outermost:
        if "," in folder or ":" in folder:
            raise UserError(f"{folder} cannot be mounted in a container: it has a comma or colon")
    return [
        each if ":" in each else f"{each}:{each}" for each in (*outermost, *settings.slurm.mounts)
    ]


def require_mounted(settings: Settings, paths: Sequence[str]) -> None:
    """For data that a run takes up later, when its containers can be given no further folder."""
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
    """A path may be a file, a prefix or a pattern."""
    return next(each for each in (path, *path.parents) if each.is_dir())
