"""Checks a user's class by reading its file, where importing it would need torch."""

import ast
from collections.abc import Collection
from pathlib import Path

from ..errors import UserError
from .finding import UsersModules, locate_importable
from .references import Reference, module_name


def check_class(text: str, arguments: Collection[str], setting: str, *, runs_here: bool) -> None:
    """Raises UserError if the class is sure not to load, or not to take these keyword arguments.

    `runs_here` is whether the ranks will find the modules that this process finds.
    """
    reference = Reference.parse(text)
    source, file = reference.source, reference.file
    if runs_here and not file and not locate_importable(top := source.partition(".")[0]):
        raise UserError(
            f"{setting}: there is no module {top}. Install it, or name its file, as in "
            f"{source.replace('.', '/')}.py:{reference.name}."
        )
    try:
        modules = UsersModules(classes=[text]).found
    except UserError as error:
        raise UserError(f"{setting}: {error}") from None
    trees = {name: _parse(*each, setting) for name, each in modules.items()}
    tree = trees.get(module_name(file) if file else source)
    if tree and not _may_define(tree, reference.name):
        classes = ", ".join(node.name for node in tree.body if isinstance(node, ast.ClassDef))
        raise UserError(
            f"{setting}: {source} has no class {reference.name}. It has {classes or 'none'}."
        )
    if tree and (problem := _mismatch(tree, reference.name, arguments)):
        raise UserError(f"{setting}: {text} {problem}")


def _parse(path: Path, text: bytes | None, setting: str) -> ast.Module:
    try:
        return ast.parse(text or b"")
    except SyntaxError as error:
        raise UserError(f"{setting}: {path}, line {error.lineno}: {error.msg}") from None


def _may_define(tree: ast.Module, name: str) -> bool:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name):
            names.add(node.id)
    return bool(names & {name, "*", "__getattr__", "globals"})


def _mismatch(tree: ast.Module, name: str, given: Collection[str]) -> str | None:
    """Says what is wrong with the arguments, if the class has a plain `__init__` of its own."""
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == name]
    if len(classes) != 1 or classes[0].decorator_list:
        return None
    for node in classes[0].body:
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            if node.decorator_list:
                return None
            taken = node.args
            plain = [each.arg for each in (*taken.posonlyargs, *taken.args)][1:]
            keywords = dict(zip((k.arg for k in taken.kwonlyargs), taken.kw_defaults, strict=True))
            needed = plain[: len(plain) - len(taken.defaults)]
            needed += [keyword for keyword, default in keywords.items() if default is None]
            known = [*plain, *keywords]
            if not taken.kwarg and (unknown := [each for each in given if each not in known]):
                return f"has no argument {unknown[0]!r}. It takes {', '.join(known) or 'none'}."
            if missing := [each for each in needed if each not in given]:
                return f"needs {', '.join(missing)} in its args"
    return None
