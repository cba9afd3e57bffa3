"""Opens the weights that `model.init_from` names, whatever their format."""

from pathlib import Path

import torch.distributed as dist

from ...run.checkpoint.snapshot import Damaged
from ...run.checkpoint.stored import StoredCheckpoint, is_checkpoint
from ...run.errors import UserError
from ...run.model.weights import WeightSource
from ...run.pretrained.copies import readable_source
from ...run.pretrained.files import find_source, is_torch_dist
from ...run.pretrained.resolving import check_shape
from ...run.settings import Settings
from ..verification import Ranks, verify_together


def open_weights(settings: Settings) -> WeightSource:
    """Opens `model.init_from`. Every rank must call it. `fetch_weights` does any download."""
    source = str(settings.model.init_from)
    folder = find_source(readable_source(source, settings.run.dir))
    check_shape(folder, settings.model)
    if is_checkpoint(folder):
        return _checkpoint_weights(folder, source)
    if is_torch_dist(folder):
        from .torch_dist import TorchDistWeights

        return TorchDistWeights(folder, settings.model)
    from .hugging_face import HuggingFaceWeights

    return HuggingFaceWeights(folder, settings.model)


def _checkpoint_weights(folder: Path, source: str) -> WeightSource:
    """Opens a checkpoint. The ranks, if there are any, share the work of verifying it."""
    has_ranks = dist.is_initialized()
    ranks = Ranks(dist.get_rank(), dist.get_world_size()) if has_ranks else Ranks(0, 1)
    try:
        return verify_together(lambda: StoredCheckpoint(folder), ranks)
    except Damaged as error:
        way_out = "" if folder == Path(source) else f". Mend it, and delete its copy {folder}."
        raise UserError(f"model.init_from={source} is damaged: {error}{way_out}") from None
