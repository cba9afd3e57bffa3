"""The life of one rank of an evaluation. Call `import_training` before importing this."""

import torch.distributed as dist

from ...run.errors import UserError
from ...run.model.layout import Layout
from ..data.batches import Batches
from ..data.held_out import HeldOutReader
from ..model.kernels import choose_kernels
from ..setup.groups import claim_device, connect_groups, join_world, split_world
from ..validation import held_out_loss
from .job import EvaluationJob
from .model import ForwardModel

# Nothing watches these ranks, and some may wait while others read their weights from slow storage.
TIMEOUT_SECONDS = 3600


def evaluate(job: EvaluationJob, store: dist.Store, rank: int) -> dict[str, float]:
    """Joins the other ranks, and gives the mean loss per token of each set."""
    settings = job.settings
    layout, kernels = Layout.of(settings, settings.ranks), choose_kernels(settings, job.device)
    # Each node has looked for the newest checkpoint by itself, perhaps beside a live run.
    if (first := int(store.compare_set("step", "", str(job.step)))) != job.step:
        raise UserError(f"the nodes have opened steps {first} and {job.step}. Give --step.")
    device = claim_device(job.device, rank % settings.cluster.ranks_per_node)
    join_world(store, rank, layout.ranks, device, TIMEOUT_SECONDS)
    split_world(layout, settings.run.seed, TIMEOUT_SECONDS)
    connect_groups(layout, device)
    model = ForwardModel(settings, layout, kernels, job.weights, job.rounds_weights)
    losses = {}
    for each in job.sets:
        reader = HeldOutReader(each, settings)
        batches = Batches(settings, layout, kernels, reader, device)
        size = settings.train.global_batch
        losses[each.name] = held_out_loss(reader, batches, size, model.summed_loss)
    dist.barrier()
    dist.destroy_process_group()
    return losses
