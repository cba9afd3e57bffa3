"""From a recipe or file, and overrides, to checked settings."""

import difflib
import os
from collections.abc import Sequence
from functools import reduce
from importlib import resources
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import UserError
from ..system.files import is_file, is_there
from ..system.logs import log
from ..system.paths import absolute
from ..system.small_files import read_text
from .blend_files import with_blend_read
from .commands import may_hold_commands
from .explain import explain_invalid, show
from .family import with_users_spec
from .length import superseded
from .rules import broken_rules, exceeded_ceilings
from .schema import Settings
from .stored import SETTINGS, SHARED_SETTINGS, Tree, relocated, run_holding
from .yaml_text import MAX_DEPTH, parse_yaml

MAX_FILES = 16
NO_FILE = "\0"
"""Stands for a `config` that was left out. No command line can hold it."""


def load_settings(config: str, overrides: Sequence[str] = ()) -> Settings:
    """Reads `config`, a YAML file or a recipe's name, applies each `key=value`, and checks it all.

    It reads nothing but those files, so `model.init_from` is only text here. A command that trains
    or plans what a user has named calls `pretrained.resolving.resolve_settings` instead.
    """
    return checked(with_users_spec(read_tree(config, overrides)))


def checked(tree: Tree) -> Settings:
    """Gives the tree as settings, or raises UserError with a line for each mistake in it."""
    try:
        settings = Settings.model_validate(tree)
    except ValidationError as error:
        raise UserError(explain_invalid(error)) from None
    if problems := exceeded_ceilings(settings) or broken_rules(settings):
        raise UserError("\n".join(problems))
    return settings


def read_tree(config: str, overrides: Sequence[str] = ()) -> Tree:
    """Gives the settings as they were written, merged but unchecked."""
    return read_layers(config, overrides)[0]


def read_layers(config: str, overrides: Sequence[str] = ()) -> tuple[Tree, list[Tree]]:
    """Gives the merged tree, and the layers that made it: each file, then all the overrides.

    With no `config`, as a user's script may be run, the overrides change the defaults.
    """
    path = _locate(config, Path.cwd()) if config != NO_FILE else None
    files = [_with_blend(tree) for tree in _read_with_parents(path, ())] if path else []
    changes = [_with_blend(_parse_override(override)) for override in overrides]
    tree = reduce(_merge, [*files, *changes])
    tree = _merge({"run": {"dir": f"runs/{path.stem}"}} if path else {}, _without_nulls(tree))
    return tree, [*files, reduce(_merge, changes, {})]


def section_of(tree: Tree, name: str) -> Tree:
    """Gives a section of an unchecked tree, or an empty one if it is missing or malformed."""
    section = tree.get(name)
    return section if isinstance(section, dict) else {}


def run_dir_of(tree: Tree) -> Path | None:
    """Gives `run.dir` of an unchecked tree, or None if it is missing or is not a path."""
    try:
        return Path(absolute(str(section_of(tree, "run")["dir"])))
    except (KeyError, ValueError):
        return None


def recipes() -> dict[str, Path]:
    """Gives the packaged recipes' files, by name."""
    folder = Path(str(resources.files("outlast.configs")))
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _locate(config: str, folder: Path) -> Path:
    known = recipes()
    try:
        if is_file(path := folder / Path(config).expanduser()):
            return path.absolute()
        is_run = is_file(path / SETTINGS)
    except OSError as error:
        raise UserError(f"cannot read {show(config)}: {error.strerror}") from None
    except RuntimeError:
        raise UserError(f"{show(config)} names a home folder that does not exist") from None
    if config in known:
        return known[config]
    if is_run:
        raise UserError(f"{show(config)} is a folder. Did you mean {Path(config) / SETTINGS}?")
    close = difflib.get_close_matches(config, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The recipes are {', '.join(known)}."
    raise UserError(f"{show(config)} is neither a file nor a recipe. {hint}")


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> list[Tree]:
    """Gives the file's settings, after those of each file that it extends."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself")
    if len(children) == MAX_FILES:
        raise UserError(f"{children[0]} begins a chain of over {MAX_FILES} files by `extends`")
    tree = _read(path)
    if tree is None and children:
        tree = {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} should hold sections such as `train:`, with settings under each")
    if "extends" not in tree:
        return [tree]
    parent = tree.pop("extends")
    if not isinstance(parent, str | int | float):
        raise UserError(f"{path}: `extends` should name one recipe or file, not {show(parent)}")
    parent_path = _locate(str(parent), path.parent)
    return [*_read_with_parents(parent_path, (*children, path.resolve())), tree]


def _read(path: Path) -> Any:
    """Parses one file.

    A run's own file is adjusted to the folder that holds it now, and teammates get it without its
    commands.
    """
    if (root := run_holding(path)) is None:
        return parse_yaml(read_text(path), str(path))
    shared = path.with_name(SHARED_SETTINGS)
    if not os.access(path, os.R_OK) and is_there(shared):
        log.warning(f"the commands in {path} are private to its owner, and are left out")
        path = shared
    tree = parse_yaml(read_text(path), str(path))
    return relocated(tree, root) if isinstance(tree, dict) else tree


def _parse_override(override: str) -> Tree:
    key, equals, text = override.partition("=")
    parts = key.strip().split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH or not key.isprintable():
        raise UserError(f"{show(override)} is not key=value, such as train.steps=100")
    tree: Any = parse_yaml(text, key if may_hold_commands(key.strip()) else show(override))
    for part in reversed(parts):
        tree = {part: tree}
    return dict(tree)


def _with_blend(tree: Tree) -> Tree:
    return tree | {"data": with_blend_read(data)} if (data := section_of(tree, "data")) else tree


def _merge(base: Tree, changes: Tree, top: bool = True) -> Tree:
    merged = dict(base)
    if top and (gone := superseded(section_of(changes, "train"))) and section_of(base, "train"):
        merged["train"] = {key: value for key, value in base["train"].items() if key not in gone}
    for key, value in changes.items():
        if not isinstance(base.get(key), dict):
            merged[key] = value
        elif isinstance(value, dict):
            merged[key] = _merge(merged[key], value, top=False)
        # A section whose lines are all commented out changes nothing.
        elif not (top and value is None):
            merged[key] = value
    return merged


def _without_nulls(tree: Tree) -> Tree:
    """Drops each null, so that the setting takes its default."""
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in tree.items()
        if value is not None
    }
