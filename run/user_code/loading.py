"""Imports the class that a setting names."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from ..errors import UserError
from .references import Reference, module_name


def load_class[T](text: str, base: type[T], setting: str) -> type[T]:
    """Gives the subclass of `base` that `text` names, or raises UserError that names `setting`.

    A file is run once in each process, and can import the modules beside it.
    """
    reference = Reference.parse(text)
    try:
        file = reference.file
        module = _import_file(file) if file else importlib.import_module(reference.source)
    except (Exception, SystemExit) as error:
        raise UserError(f"{setting}: cannot import {reference.source}: {_why(error)}") from error
    found = getattr(module, reference.name, None)
    if found is None:
        raise UserError(f"{setting}: {reference.source} has no class {reference.name}")
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{setting}: {text} should be a subclass of {base.__name__}")
    return found


def _import_file(file: Path) -> ModuleType:
    name = module_name(file)
    if name in sys.modules:
        return sys.modules[name]
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    # Only a frozen copy is found by this name.
    spec = importlib.util.find_spec(name) or importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _why(error: BaseException) -> str:
    """Describes an error in one line, with the innermost place in a file that it came from."""
    frames = traceback.extract_tb(error.__traceback__)
    own = (__file__, importlib.__file__)
    places = [f for f in frames if f.filename not in own and not f.filename.startswith("<")]
    place = f" ({places[-1].filename}, line {places[-1].lineno})" if places else ""
    return f"{type(error).__name__}: {error}{place}"
