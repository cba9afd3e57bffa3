"""`model.init_from`: the source decides the model's shape, and is fetched once for all ranks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..errors import UserError
from ..files import write_atomically
from .data import BYTES
from .explain import show
from .fields import absolute
from .llama_config import CONFIG, SHAPE, read_object, read_shape
from .pretrained_files import fetch_description, fetch_tensors, is_torch_dist
from .schema import Model, Settings
from .yaml_text import parse_yaml

Tree = dict[str, Any]


def follow_source(tree: Tree, layers: Sequence[Tree]) -> Tree:
    """Gives `tree` its source's shape. `layers` made the tree: each file, then the overrides."""
    source, run_dir = _section(tree, "model").get("init_from"), _run_dir(tree)
    well_formed = isinstance(source, str | int | float) and isinstance(tree.get("data", {}), dict)
    if not well_formed or run_dir is None:
        return tree
    try:
        return _follow(tree, layers, _resolve(str(source), run_dir), run_dir)
    except OSError as error:
        raise UserError(f"model.init_from={show(source)}: {error.strerror}") from None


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
    shape, tokenizer = stated, None
    # A run's own settings.yaml states everything, and so needs no source.
    if len(stated) < len(SHAPE):
        found, tokenizer = _recall(source, run_dir) or _inspect(source)
        shape = _agreed(found, stated, source) if found else {}
    chose_tokenizer = any(_section(layer, "data").get("tokenizer") for layer in layers[named:])
    if tokenizer and not chose_tokenizer and data.get("tokenizer", BYTES) == BYTES:
        data = data | {"tokenizer": tokenizer}
    kept = _kept_tokenizer(run_dir)
    if data.get("tokenizer") == source and _is_gone(source) and kept.is_dir():
        data = data | {"tokenizer": str(kept)}
    return tree | {"model": model | shape | {"init_from": source}, "data": data}


def fetch_weights(settings: Settings) -> None:
    """Downloads and checks the source, unless the run has a checkpoint to go on from."""
    # Both import the settings package, which imports this file.
    from ..data import has_checkpoints, tokenizer_files
    from .pretrained_tensors import locate_tensors

    source = settings.model.init_from
    if source is None or has_checkpoints(settings):
        return
    folder = fetch_description(source)
    check_shape(folder, settings.model)
    if not Path(source).is_absolute():
        fetch_tensors(source)
    if not is_torch_dist(folder):
        locate_tensors(folder, settings.model)
    if settings.data.tokenizer == source and Path(source).is_absolute():
        kept = _kept_tokenizer(Path(settings.run.dir))
        try:
            kept.mkdir(parents=True, exist_ok=True)
            for name, file in tokenizer_files(source).items():
                write_atomically(kept / name, file.read_bytes())
        except OSError as error:
            raise UserError(f"cannot copy the tokenizer to {kept}: {error.strerror}") from None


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


def _inspect(source: str) -> tuple[Model | None, str | None]:
    """The source's shape and tokenizer, where it has them."""
    folder = fetch_description(source)
    shape = _shape_in(folder)
    if shape and _section(read_object(folder / CONFIG), "outlast").get("tokenizer") == BYTES:
        return shape, BYTES
    if not (folder / "tokenizer.json").exists():
        return shape, None
    return shape, str(folder) if Path(source).is_absolute() else source


def _recall(source: str, run_dir: Path) -> tuple[Model, str] | None:
    """The same from the run itself, so that its first command resumes it without the source."""
    recorded = _recorded(run_dir)
    if recorded and recorded.model.init_from == source and not Path(source).is_dir():
        return recorded.model, recorded.data.tokenizer
    return None


def _recorded(run_dir: Path) -> Settings | None:
    path = run_dir / "settings.yaml"
    try:
        return Settings.model_validate(parse_yaml(path.read_bytes(), str(path)))
    except (OSError, UserError, ValidationError):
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


def _kept_tokenizer(run_dir: Path) -> Path:
    """A copy of the source's, which stands in once the source is deleted."""
    return run_dir / "tokenizer"
