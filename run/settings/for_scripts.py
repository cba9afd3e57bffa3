"""The settings of a run that supervises a user's script, which needs only the cluster's."""

import json
from collections.abc import Sequence
from pathlib import Path

from ..system.files import is_file
from .loading import NO_FILE, read_layers, read_tree, section_of
from .rules import CEILINGS

# Enough that the estimate of a shrunken run's pace is in proportion to its ranks.
_SEQUENCES_PER_RANK = 32


def config_and_overrides(arguments: Sequence[str], script: Sequence[str]) -> tuple[str, list[str]]:
    """Reads the arguments before `--`, which may leave CONFIG out, or be none at all."""
    if _begin_with_config(arguments):
        config, *overrides = arguments
    else:
        name = script[1] if script[0] == "-m" else Path(script[0]).stem
        folder = json.dumps(f"runs/{name}", ensure_ascii=False)
        config, overrides = NO_FILE, [f"run.dir={folder}", *arguments]
    return config, [*overrides, *_batch_that_fits(config, overrides)]


def states_run_dir(arguments: Sequence[str]) -> bool:
    """Whether those arguments, or their file, name the run's folder, which else is a default."""
    config, *overrides = arguments if _begin_with_config(arguments) else [NO_FILE, *arguments]
    layers = read_layers(config, overrides)[1] if arguments else []
    return any(section_of(layer, "run").get("dir") for layer in layers)


def _begin_with_config(arguments: Sequence[str]) -> bool:
    return bool(arguments) and ("=" not in arguments[0] or is_file(Path(arguments[0])))


def _batch_that_fits(config: str, overrides: Sequence[str]) -> list[str]:
    """Stands in for the default batch, which a script does not use and few clusters can divide."""
    tree = read_tree(config, overrides)
    cluster = section_of(tree, "cluster")
    nodes, per_node = cluster.get("nodes", 1), cluster.get("ranks_per_node", 1)
    is_sound = all(type(count) is int and count > 0 for count in (nodes, per_node))
    if not is_sound or "global_batch" in section_of(tree, "train"):
        return []
    ranks = nodes * per_node
    each = max(1, min(_SEQUENCES_PER_RANK, CEILINGS["train.global_batch"] // ranks))
    return [f"train.global_batch={ranks * each}"]
