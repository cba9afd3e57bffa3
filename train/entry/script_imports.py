"""Imports the libraries at the top of a user's script in a standby, before the script starts.

A trainer's imports take most of a restart. But a library may read variables as it is imported,
which the script or one of its own modules could have set first. So this goes only as far as the
script's first statement that is not an import of a library known to be harmless.
"""

import ast
import contextlib
import sys
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path

_LIBRARIES = {
    *("accelerate", "datasets", "lightning", "numpy", "outlast", "safetensors", "tokenizers"),
    *("torch", "torchdata", "torchtitan", "tqdm", "transformers", "wandb", "yaml"),
}


def leading_imports(text: bytes, folder: Path) -> list[ast.stmt]:
    """Gives the statements that may run early. A module in `folder` hides a library of its name."""

    def is_harmless(statement: ast.stmt) -> bool:
        match statement:
            case ast.Import(names=names):
                packages = {each.name.partition(".")[0] for each in names}
            case ast.ImportFrom(module=str(module), level=0):
                packages = {module.partition(".")[0]}
            case ast.Expr(value=ast.Constant()):  # a docstring
                return True
            case _:
                return False
        known = packages <= _LIBRARIES | sys.stdlib_module_names
        specs = (PathFinder.find_spec(name, [str(folder)]) for name in packages)
        return known and not any(spec and spec.origin for spec in specs)

    return list(takewhile(is_harmless, ast.parse(text).body))


def import_leading(file: Path, folder: Path) -> None:
    """Runs them. Whatever is wrong with the script is left for the script itself to raise."""
    with contextlib.suppress(Exception):
        statements = leading_imports(file.read_bytes(), folder)
        exec(compile(ast.Module(statements, []), file, "exec"), {})


def correct_imported_rank(rank: int) -> None:
    """Lightning reads RANK as it is imported, when a standby does not know its own."""
    if module := sys.modules.get("lightning.fabric.utilities.rank_zero"):
        module.rank_zero_only.rank = rank
