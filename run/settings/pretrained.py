"""`model.init_from` decides the model's shape and tokenizer, and is fetched once for all ranks."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import UserError
from ..system.globbing import matching_in
from ..system.paths import absolute
from .copies import Copy
from .data import BYTES
from .explain import show
from .llama_config import CONFIG, SHAPE, read_object, read_shape
from .pretrained_files import (
    description_files,
    fetch_description,
    fetch_tensors,
    find_source,
    is_torch_dist,
)
from .schema import Model, Settings
from .stored import SETTINGS, SHARED_SETTINGS, relocated
from .tokenizer_files import (
    HOW_TO_CONVERT,
    TOKENIZER,
    TOKENIZER_FILES,
    files_in,
    find_tokenizer,
    needs_no_network,
)
from .yaml_text import parse_yaml

Tree = dict[str, Any]

# The 257 tokens of `bytes`, with room for padding. A larger model was made for another tokenizer.
LARGEST_BYTES_VOCAB = 512


def follow_source(tree: Tree, layers: Sequence[Tree]) -> Tree:
    """Gives `tree` its source's shape and tokenizer.

    `layers` made the tree: each file, then the overrides.
    """
    source, run_dir = _section(tree, "model").get("init_from"), _run_dir(tree)
    if run_dir is None or not isinstance(tree.get("data", {}), dict):
        return tree
    if isinstance(source, str | int | float):
        try:
            tree = _follow(tree, layers, _resolve(str(source), run_dir), run_dir)
        except OSError as error:
            raise UserError(f"model.init_from={show(source)}: {error.strerror}") from None
    # A fork's layers also name the run that it comes from.
    return _with_copy_if_gone(tree, [run_dir, *filter(None, map(_run_dir, layers))])


def _follow(tree: Tree, layers: Sequence[Tree], source: str, run_dir: Path) -> Tree:
    model, data = _section(tree, "model"), _section(tree, "data")
    # What came before the source was named is a recipe's, and gives way to it.
    named = max(i for i, layer in enumerate(layers) if "init_from" in _section(layer, "model"))
    stated = {
        key: model.get(key)
        for layer in layers[named:]
        for key, value in _section(layer, "model").items()
        if key in SHAPE and (value is not None or key == "rope_scaling")
    }
    shape = stated
    # A run's own settings.yaml states everything, and so needs no source.
    if len(stated) < len(SHAPE):
        found = _recalled_shape(source, run_dir) or _shape_in(fetch_description(source))
        shape = _agreed(found, stated, source) if found else {}
    model = model | shape | {"init_from": source}
    if not any(_section(layer, "data").get("tokenizer") for layer in layers[named:]):
        recipes = data.get("tokenizer", BYTES)
        tokenizer = _recalled_tokenizer(source, run_dir, recipes)
        data = data | {"tokenizer": tokenizer or _tokenizer_of(source, model, recipes)}
    return tree | {"model": model, "data": data}


def _tokenizer_of(source: str, model: Tree, recipes: Any) -> Any:
    """The source's own tokenizer. Without one that can be read, `bytes` is never a guess."""
    folder = fetch_description(source)
    config = read_object(folder / CONFIG) if (folder / CONFIG).exists() else {}
    if _section(config, "outlast").get("tokenizer") == BYTES:
        return BYTES
    if (folder / TOKENIZER).exists():
        return str(folder) if Path(source).is_absolute() else source
    if recipes != BYTES:
        return recipes
    way_out = "Set data.tokenizer to the one that it was trained with."
    if files := files_in(folder, TOKENIZER_FILES):
        raise UserError(
            f"model.init_from={source} has its tokenizer in {', '.join(files)}, and only a "
            f"{TOKENIZER} can be read. {way_out} {HOW_TO_CONVERT}"
        )
    if isinstance(vocab := model.get("vocab"), int) and vocab > LARGEST_BYTES_VOCAB:
        raise UserError(
            f"model.init_from={source} has no tokenizer, and its {vocab:,} tokens are not those "
            f"of `bytes`. {way_out}"
        )
    return BYTES


def _with_copy_if_gone(tree: Tree, run_dirs: list[Path]) -> Tree:
    """The run's copy of its tokenizer stands in once the original is deleted."""
    data, source = _section(tree, "data"), _section(tree, "model").get("init_from")
    with contextlib.suppress(ValueError, OSError):  # the check of all settings explains it
        path = absolute(str(data.get("tokenizer", BYTES)))
        for copy in map(Copy.of_tokenizer, run_dirs if _is_gone(path) else []):
            # Version 0.1.0 copied only the source's tokenizer, and did not say so.
            if (copy.origin or source) == path and copy.folder.is_dir():
                return tree | {"data": data | {"tokenizer": str(copy.folder)}}
    return tree


def fetch_weights(settings: Settings) -> None:
    """Downloads and checks the source, and copies what an export will need into the run's folder.

    A run that has a checkpoint goes on from that, and needs neither the source nor room for copies.
    """
    # Both import the settings package, which imports this file.
    from ..data import has_checkpoints
    from ..model.pretrained_tensors import locate_tensors

    if has_checkpoints(settings):
        with contextlib.suppress(UserError):  # then an export looks for the originals
            _copy_tokenizer(settings, refresh=False)
        with contextlib.suppress(UserError):
            _copy_source(settings, refresh=False)
        return
    if (source := settings.model.init_from) is not None:
        folder = fetch_description(source)
        check_shape(folder, settings.model)
        if not Path(source).is_absolute():
            fetch_tensors(source)
        if not is_torch_dist(folder):
            locate_tensors(folder, settings.model)
    _copy_source(settings, refresh=True)
    _copy_tokenizer(settings, refresh=True)


def _copy_tokenizer(settings: Settings, *, refresh: bool) -> None:
    name, copy = settings.data.tokenizer, Copy.of_tokenizer(Path(settings.run.dir))
    # Prepared data trains without its tokenizer, so a name is not downloaded for this.
    if name != BYTES and needs_no_network(name) and (refresh or copy.origin != name):
        _write(copy, name, find_tokenizer(name))


def _copy_source(settings: Settings, *, refresh: bool) -> None:
    source, copy = settings.model.init_from, Copy.of_source(Path(settings.run.dir))
    if source is not None and (refresh or copy.origin != source):
        check_shape(find_source(source), settings.model)
        _write(copy, source, description_files(source))


def _write(copy: Copy, origin: str, files: dict[str, Path]) -> None:
    try:
        copy.replace(origin, files)
    except OSError as error:
        raise UserError(f"cannot copy {origin} to {copy.folder}: {error.strerror}") from None


def check_shape(folder: Path, model: Model) -> None:
    if found := _shape_in(folder):
        _refuse_differences(model, found, str(model.init_from))


def _shape_in(folder: Path) -> Model | None:
    """Megatron-LM's checkpoints have no config.json, so there the settings give the shape."""
    if (folder / CONFIG).exists():
        return read_shape(folder / CONFIG)
    if is_torch_dist(folder):
        return None
    raise UserError(
        f"model.init_from: {folder} has no {CONFIG}, and is no torch_dist checkpoint. "
        "`outlast export` makes either from a run."
    )


def _recalled_shape(source: str, run_dir: Path) -> Model | None:
    """From the run itself, so that its first command resumes it without the source."""
    recorded = _recorded(run_dir)
    if recorded and recorded.model.init_from == source and not Path(source).is_dir():
        return recorded.model
    return None


def _recalled_tokenizer(source: str, run_dir: Path, recipes: Any) -> Any:
    """A run that has trained keeps its tokenizer, whatever the source holds by now."""
    recorded = _recorded(run_dir)
    has_trained = bool(matching_in(run_dir, "checkpoints/step-*"))
    if not (recorded and recorded.model.init_from == source and (has_trained or _is_gone(source))):
        return None
    used = recorded.data.tokenizer
    was_the_sources = used in (BYTES, source, str(Copy.of_tokenizer(run_dir).folder))
    return used if was_the_sources or recipes == BYTES else recipes


def _recorded(run_dir: Path) -> Settings | None:
    for path in (run_dir / SETTINGS, run_dir / SHARED_SETTINGS):
        with contextlib.suppress(OSError, UserError, ValidationError):
            if isinstance(tree := parse_yaml(path.read_bytes(), str(path)), dict):
                return Settings.model_validate(relocated(tree, run_dir))
    return None


def _resolve(source: str, run_dir: Path) -> str:
    """A folder becomes an absolute path, even one that was deleted since the run began."""
    try:
        path = absolute(source)
    except ValueError as error:
        raise UserError(f"model.init_from={show(source)}: {error}") from None
    if source.startswith(("~", ".", "/")) or not _is_gone(path):
        return path
    recorded = _recorded(run_dir)
    return path if recorded and recorded.model.init_from == path else source


def _agreed(found: Model, stated: Tree, source: str) -> Tree:
    shape = found.model_dump(include=set(SHAPE))
    if shape["rope_scaling"] and isinstance(stated.get("rope_scaling"), dict):
        stated = stated | {"rope_scaling": shape["rope_scaling"] | stated["rope_scaling"]}
    try:
        _refuse_differences(Model.model_validate(shape | stated), found, source)
    except ValidationError:
        return shape | stated  # the check of all settings explains it
    return shape


def _refuse_differences(asked: Model, found: Model, source: str) -> None:
    ours, theirs = asked.model_dump(), found.model_dump()
    if problems := [
        f"model.{key}={show(ours[key])}: model.init_from={source} has {show(theirs[key])}. "
        f"Leave model.{key} out."
        for key in SHAPE
        if ours[key] != theirs[key]
    ]:
        raise UserError("\n".join(problems))


def _section(tree: Tree, name: str) -> Tree:
    section = tree.get(name)
    return section if isinstance(section, dict) else {}


def _run_dir(tree: Tree) -> Path | None:
    try:
        return Path(absolute(str(_section(tree, "run")["dir"])))
    except (KeyError, ValueError):
        return None


def _is_gone(source: str) -> bool:
    return Path(source).is_absolute() and not Path(source).exists()
