"""Takes a run's model shape and tokenizer from `model.init_from`, as its settings are loaded."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..checkpoint.folder import CheckpointFolder
from ..checkpoint.stored import is_checkpoint
from ..errors import UserError
from ..settings.data import BYTES
from ..settings.explain import show
from ..settings.family import with_users_spec
from ..settings.loading import checked, read_layers, run_dir_of, section_of
from ..settings.schema import Model, Settings
from ..settings.stored import SETTINGS, SHARED_SETTINGS, Tree, relocated
from ..settings.yaml_text import parse_yaml
from ..system.files import is_folder, is_there
from ..system.paths import absolute
from .checkpoints import trained_with
from .copies import Copy, is_gone, readable_source, with_copied_tokenizer
from .files import fetch_description, is_torch_dist
from .hf_config import CONFIG, SHAPE, SIZES, read_object, read_shape
from .tokenizer_files import (
    HOW_TO_CONVERT,
    TOKENIZER,
    TOKENIZER_FILES,
    files_in,
)

# The 257 tokens of `bytes`, with room for padding. A larger model was made for another tokenizer.
LARGEST_BYTES_VOCAB = 512


def resolve_settings(config: str, overrides: Sequence[str] = ()) -> Settings:
    """Loads settings as `load_settings` does, with the shape and tokenizer of `model.init_from`.

    For a name on the hub this downloads its config and tokenizer, unless they are cached or the
    settings state all that they would give. It never downloads weights.
    """
    tree, layers = read_layers(config, overrides)
    tree = with_users_spec(tree)
    source, run_dir = section_of(tree, "model").get("init_from"), run_dir_of(tree)
    # Otherwise there is no source, or there is a mistake that `checked` explains.
    if run_dir and isinstance(source, str | int | float) and isinstance(tree.get("data", {}), dict):
        try:
            tree = _with_source(tree, layers, _path_or_name(str(source), run_dir), run_dir)
        except OSError as error:
            raise UserError(f"model.init_from={show(source)}: {error.strerror}") from None
    return checked(with_copied_tokenizer(tree, layers))


def _with_source(tree: Tree, layers: Sequence[Tree], source: str, run_dir: Path) -> Tree:
    """Gives the tree with the source's shape and tokenizer, where the user has stated none."""
    model, data = section_of(tree, "model"), section_of(tree, "data")
    # Layers before the one that names the source are a recipe's, and give way to the source.
    named = max(i for i, layer in enumerate(layers) if "init_from" in section_of(layer, "model"))
    stated = {
        key: model.get(key)
        for layer in layers[named:]
        for key, value in section_of(layer, "model").items()
        if key in SHAPE and (value is not None or key == "rope_scaling")
    }
    shape = stated
    readable = readable_source(source, run_dir) if is_gone(source) else source
    # A run's own settings.yaml states everything, and so needs no source.
    if not stated.keys() >= set(SIZES):
        found = _recalled_shape(source, run_dir)
        found = found or _shape_in(fetch_description(readable), model.get("family"))
        shape = _agreed(found, stated, source) if found else {}
    model = model | shape | {"init_from": source}
    if not any(section_of(layer, "data").get("tokenizer") for layer in layers[named:]):
        from_recipe = data.get("tokenizer", BYTES)
        tokenizer = _recalled_tokenizer(source, run_dir, from_recipe)
        if not tokenizer and readable != source:  # it was pruned before the run ever started
            tokenizer = Copy.of_tokenizer(run_dir).origin
        data = data | {"tokenizer": tokenizer or _tokenizer_of(readable, model, from_recipe)}
    return tree | {"model": model, "data": data}


def _tokenizer_of(source: str, model: Tree, from_recipe: Any) -> Any:
    """Gives the source's own tokenizer, or else the recipe's. It never guesses `bytes`."""
    folder = fetch_description(source)
    if is_checkpoint(folder):
        if is_folder(Copy.of_tokenizer(folder).folder):
            return str(folder)
        trained, name = trained_with(folder)
        if name != BYTES or trained.vocab <= LARGEST_BYTES_VOCAB:
            return name
    config = read_object(folder / CONFIG) if is_there(folder / CONFIG) else {}
    if section_of(config, "outlast").get("tokenizer") == BYTES:
        return BYTES
    if is_there(folder / TOKENIZER):
        return str(folder) if Path(source).is_absolute() else source
    if from_recipe != BYTES:
        return from_recipe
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


def check_shape(folder: Path, model: Model) -> None:
    """Raises UserError if the config.json in the folder describes another model."""
    if found := _shape_in(folder, model.family):
        _refuse_differences(model, found, str(model.init_from))


def _shape_in(folder: Path, family: object) -> Model | None:
    """Gives the shape in the folder's config.json. Megatron-LM's checkpoints state none."""
    if is_checkpoint(folder):
        return trained_with(folder)[0]
    if is_there(folder / CONFIG):
        return read_shape(folder / CONFIG, family)
    if is_torch_dist(folder):
        return None
    raise UserError(
        f"model.init_from: {folder} has no {CONFIG}, and is no torch_dist checkpoint. "
        "From a run, name one of its checkpoints, or a folder from `outlast export`."
    )


def _recalled_shape(source: str, run_dir: Path) -> Model | None:
    """Gives the shape that the run has stored, so that it resumes without its source."""
    recorded = _recorded(run_dir)
    if recorded and recorded.model.init_from == source and not is_folder(Path(source)):
        return recorded.model
    return None


def _recalled_tokenizer(source: str, run_dir: Path, from_recipe: Any) -> Any:
    """Gives the tokenizer of a run that has trained, whatever its source holds by now."""
    recorded = _recorded(run_dir)
    has_trained = bool(CheckpointFolder.of_run(run_dir).steps())
    if not (recorded and recorded.model.init_from == source and (has_trained or is_gone(source))):
        return None
    used = recorded.data.tokenizer
    was_the_sources = used in (BYTES, source, str(Copy.of_tokenizer(run_dir).folder))
    was_the_sources = was_the_sources or is_checkpoint(Path(source))
    return used if was_the_sources or from_recipe == BYTES else from_recipe


def _recorded(run_dir: Path) -> Settings | None:
    """Gives the settings that the run has stored, if they can be read."""
    for path in (run_dir / SETTINGS, run_dir / SHARED_SETTINGS):
        with contextlib.suppress(OSError, UserError, ValidationError):
            if isinstance(tree := parse_yaml(path.read_bytes(), str(path)), dict):
                return Settings.model_validate(relocated(tree, run_dir))
    return None


def _path_or_name(source: str, run_dir: Path) -> str:
    """Makes a folder's path absolute, even one deleted since the run began. A name stays."""
    try:
        path = absolute(source)
    except ValueError as error:
        raise UserError(f"model.init_from={show(source)}: {error}") from None
    if source.startswith(("~", ".", "/")) or not is_gone(readable_source(path, run_dir)):
        return path
    recorded = _recorded(run_dir)
    return path if recorded and recorded.model.init_from == path else source


def _agreed(found: Model, stated: Tree, source: str) -> Tree:
    """Gives the source's shape, and raises UserError if a stated value differs from it."""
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
    differing = [key for key in SHAPE if ours[key] != theirs[key]]
    # These can say the same in two ways, such as a head_dim that is given or left to follow.
    for key, meaning in (("family", "spec"), ("qk_norm", "spec"), ("head_dim", "head_size")):
        if key in differing and getattr(asked, meaning) == getattr(found, meaning):
            differing.remove(key)
    for model, shown in ((asked, ours), (found, theirs)):
        spec = model.spec
        name = model.family if isinstance(model.family, str) else f"a spec of {spec.model_type}"
        shown |= {"family": name, "qk_norm": spec.qk_norm, "head_dim": model.head_size}
    if problems := [
        f"model.{key}={show(ours[key])}: model.init_from={source} has {show(theirs[key])}. "
        + (f"Leave model.{key} out." if key in asked.model_fields_set else f"Set model.{key}.")
        for key in differing
    ]:
        raise UserError("\n".join(problems))
