"""Where whole-model weights are read from: `model.init_from`, or a run's checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ...run.checkpoint.snapshot import Damaged
from ...run.checkpoint.stored import CheckpointReader
from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.model.weights import WeightSource
from ...run.pretrained.files import find_source, is_torch_dist
from ...run.pretrained.resolving import check_shape
from ...run.saving.readers import reading
from ...run.settings import Settings


def open_weights(settings: Settings) -> WeightSource:
    """Opens `model.init_from`. It reads local files only: `fetch_weights` does any download."""
    folder = find_source(str(settings.model.init_from))
    check_shape(folder, settings.model)
    if is_torch_dist(folder):
        from .torch_dist import TorchDistWeights

        return TorchDistWeights(folder, settings.model)
    from .hugging_face import HuggingFaceWeights

    return HuggingFaceWeights(folder, settings.model)


@contextmanager
def checkpoint_weights(
    run: RunDirectory, step: int | None, warn: Callable[[str], None]
) -> Iterator[tuple[int, WeightSource]]:
    """Gives the step and the weights of that step's checkpoint, or else of the newest sound one.

    The checkpoint is verified first. While it is open, neither retention nor a rewind removes it.
    """
    with ExitStack() as holds:
        step, weights = _verified(run, step, warn, holds)
        try:
            yield step, weights
        except Damaged as error:
            raise UserError(
                f"the checkpoint of step {step} changed while it was read: {error}. A live run "
                f"leaves it in place for those who may write to {run.requests}."
            ) from None


def _verified(
    run: RunDirectory, step: int | None, warn: Callable[[str], None], holds: ExitStack
) -> tuple[int, WeightSource]:
    steps = run.checkpoints.steps()
    if not steps:
        raise UserError(f"{run.root} has no checkpoint yet")
    if step is not None and step not in steps:
        kept = ", ".join(map(str, steps))
        raise UserError(f"{run.root} has no checkpoint of step {step}. It has {kept}.")
    for candidate in reversed(steps) if step is None else [step]:
        holds.enter_context(reading(run, candidate))
        try:
            checkpoint = run.checkpoints.open(candidate)
            return candidate, CheckpointReader(checkpoint, checkpoint.verify())
        except Damaged as error:
            problem = f"the checkpoint of step {candidate} is damaged: {error}"
            if step is not None:
                raise UserError(problem) from None
            warn(problem)
    raise UserError(f"{run.root} has no sound checkpoint")
