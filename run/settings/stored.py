"""The settings that a run keeps in its folder: who may read them, and which folder they mean."""

import os
from pathlib import Path
from typing import Any

import yaml

from ..system.files import is_same, is_there, write_atomically
from ..system.globbing import matching_in
from .commands import commands_in, without_commands
from .schema import Settings

Tree = dict[str, Any]

SETTINGS = "settings.yaml"
SHARED_SETTINGS = "settings-shared.yaml"
FROZEN = "frozen.json"
BATCH_SCRIPT = "train.sbatch"

# The settings that name a place to write. A copied run may read what only its original has, but it
# never writes there.
_WRITTEN_TO = ("cache", "history")
# Version 0.1.0 took ratios of 1 or less here, which did what one barely above 1 does.
_RATIOS = (("watchdog", "straggler_ratio"), ("numerics", "spike_ratio"))
_LEAST_RATIO = 1.000001


def store_settings(folder: Path, settings: Settings) -> None:
    """Writes settings.yaml into the folder, with every setting spelled out."""
    store_tree(folder, settings.model_dump(mode="json"))


def store_tree(folder: Path, tree: Tree) -> None:
    """Writes settings.yaml. If it holds commands it is private, and others get a copy without."""
    private = bool(commands_in(tree))
    if private:
        write_atomically(folder / SHARED_SETTINGS, _as_yaml(without_commands(tree)).encode())
    write_atomically(folder / SETTINGS, _as_yaml(tree).encode(), private=private)
    if not private:
        (folder / SHARED_SETTINGS).unlink(missing_ok=True)


def upgraded(tree: Tree) -> Tree:
    """Gives stored settings with each value that is no longer accepted replaced by its equal."""
    for section, name in _RATIOS:
        ratio = tree[section].get(name) if isinstance(tree.get(section), dict) else None
        if isinstance(ratio, int | float) and 0 < ratio <= 1:
            tree = with_dotted(tree, {f"{section}.{name}": _LEAST_RATIO})
    return tree


def with_dotted(tree: Tree, values: Tree) -> Tree:
    """Gives a copy of the tree with these values, each named as `section.name` or as `name`."""
    changed = dict(tree)
    for key, value in values.items():
        section, _, name = key.partition(".")
        changed[section] = changed.get(section, {}) | {name: value} if name else value
    return changed


def _as_yaml(tree: Tree) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False)


class _Dumper(yaml.SafeDumper):
    """Quotes text such as 1e5, which PyYAML leaves bare but `parse_yaml` takes for a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = "'" if data[:1] in "-+.0123456789" else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def run_holding(path: Path) -> Path | None:
    """Gives the folder of the run that stored this settings file, or None for a user's own."""
    path = path.resolve() if path.is_symlink() else path
    if path.name not in (SETTINGS, SHARED_SETTINGS):
        return None
    folder = path.parent
    is_frozen = is_there(folder / FROZEN) or is_there(folder / BATCH_SCRIPT)
    if folder.parent.name == "jobs" and is_frozen:
        return folder.parent.parent
    signs = ("journal/0001", "checkpoints/step-*/manifest.json")
    return folder if any(matching_in(folder, sign) for sign in signs) else None


def relocated(tree: Tree, root: Path) -> Tree:
    """Adjusts a run's stored settings to `root`, the folder in which the run lies now.

    Paths into the folder that they were stored in, such as its tokenizer's, move with it. The
    result is `upgraded` too.
    """
    tree = upgraded(tree)
    run = tree.get("run", {})
    if not isinstance(run, dict):
        return tree
    before = root / str(run.get("dir", root))
    if is_same(before, root):  # keeps the spelling, by which Slurm knows the run's jobs
        return tree | {"run": run | {"dir": str(before)}}

    def move(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: move(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [move(each, key) for each in value]
        if not isinstance(value, str):
            return value
        return relocated_path(value, before, root, is_written_to=key in _WRITTEN_TO)

    moved: Tree = move(tree, "")
    return moved | {"run": run | {"dir": str(root)}}


def relocated_path(path: str, before: Path, root: Path, *, is_written_to: bool = False) -> str:
    """Gives where a path leads once the run in `before` has been moved or copied to `root`."""
    if not Path(path).is_relative_to(before):
        return path
    inside = Path(path).relative_to(before)
    top = Path(*inside.parts[:1])
    left_behind = os.path.lexists(before / top) and not os.path.lexists(root / top)
    return path if left_behind and not is_written_to else str(root / inside)
