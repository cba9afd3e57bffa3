"""Checks `outlast plan` against one true step of the Trainer, as one rank, on fake tensors.

Fake tensors have shapes and no data, and a fake process group sends nothing, so a 30B step needs
no GPU and no peers. This checks the unfused path only: torch's kernels, not Transformer Engine's.
"""

import argparse
import json
import logging
import sys
import warnings
from dataclasses import asdict, dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from outlast.run.errors import UserError
from outlast.run.model.layout import Layout
from outlast.run.plan.memory import memory
from outlast.run.plan.stage import Stage, distinct_stages, stages
from outlast.run.plan.traffic import bytes_sent
from outlast.run.pretrained.resolving import resolve_settings
from outlast.run.settings import Settings
from outlast.train.cpu import adapt_megatron

from .meter import Meter

MEMORY_TOLERANCE = 0.1
_TIMEOUT_SECONDS = 600


@dataclass(frozen=True)
class Figures:
    parameters: int
    matmul_flops: int
    peak_memory_bytes: int
    bytes_sent: dict[str, int]


def planned(stage: Stage) -> Figures:
    sent = {str(kind): count for kind, count in bytes_sent(stage).items()}
    return Figures(stage.parameters, stage.matmul_flops_per_step, memory(stage).total, sent)


def agree(plan: Figures, run: Figures) -> bool:
    return (
        plan.parameters == run.parameters
        and plan.matmul_flops == run.matmul_flops
        and abs(plan.peak_memory_bytes / run.peak_memory_bytes - 1) <= MEMORY_TOLERANCE
    )


class DryRunner:
    """Changes torch and Megatron for good, so a process has one, and trains nothing afterwards."""

    def __init__(self) -> None:
        self._meter = meter = Meter()
        warnings.simplefilter("ignore")  # Megatron's, about the GPU libraries that are absent
        logging.getLogger("megatron").setLevel(logging.ERROR)
        # Before the imports, as they are what decorates the functions.
        torch.compile = meter.compile
        adapt_megatron()

        from megatron.core.optimizer import clip_grads

        from outlast.train.model import torch_layers

        # On a GPU this is one matmul. Only a CPU converts its inputs to fp32 first.
        torch_layers.accumulate_weight_gradient = meter.one_kernel(
            torch_layers.accumulate_weight_gradient
        )
        # The rest read values, or swap parameters, which fake tensors cannot do. Parameters are
        # made in their final type, so the conversion has nothing to convert.
        torch.nn.Module._apply = lambda module, *_, **__: module
        clip_grads.l2_norm_impl = lambda *_: (torch.ones(1), None)
        dist.all_gather_object = _as_if_all_agree

    def step(self, stage: Stage) -> Figures:
        from megatron.core import parallel_state

        from outlast.train.setup.groups import split_world

        layout = stage.layout
        rank = stage.index * layout.ranks // layout.pipeline
        dist.init_process_group("fake", rank=rank, world_size=layout.ranks, store=FakeStore())
        try:
            split_world(layout, stage.settings.run.seed, _TIMEOUT_SECONDS)
            return self._train(stage.settings, layout)
        finally:
            parallel_state.destroy_model_parallel()
            dist.destroy_process_group()

    def _train(self, settings: Settings, layout: Layout) -> Figures:
        import numpy as np

        from outlast.train.checkpoint.state import ShardedState
        from outlast.train.data.batches import Batches
        from outlast.train.trainer import Trainer

        meter, device = self._meter, torch.device("cpu")
        batches = Batches(settings, layout, "torch", SimpleNamespace(end_of_text=0), device)
        text = np.ones(settings.train.seq_len + 1, np.int64)
        batch = batches.any_samples(lambda _: text, range(settings.train.global_batch))
        meter.reset()
        with FakeTensorMode(allow_non_fake_inputs=True), meter:
            trainer = Trainer(settings, layout, "torch", device)
            ShardedState(trainer, settings.model).resume(step=0)
            # As in every step but a run's first, the weights have yet to be gathered.
            for ddp_chunk in trainer.ddp_chunks:
                for buckets in ddp_chunk.bucket_groups:
                    buckets.param_gather_dispatched = False
            meter.bytes_sent.clear()
            trainer.compute_gradients(batch)
            trainer.update(settings.optimizer.lr)
        weights = {weight for chunk in trainer.chunks for weight in chunk.parameters()}
        parameters = sum(weight.numel() for weight in weights)
        return Figures(parameters, meter.matmul_flops, meter.peak_bytes, dict(+meter.bytes_sent))


def _as_if_all_agree(gathered: list[object], mine: object, **_: object) -> None:
    gathered[:] = [mine] * len(gathered)


def unfused_stages(config: str, overrides: list[str]) -> list[Stage]:
    settings = resolve_settings(config, [*overrides, "train.kernels=torch", "train.device=cpu"])
    return stages(settings, Layout.of(settings, settings.ranks))


def _show(stage: Stage, plan: Figures, run: Figures) -> None:
    rows = [
        ("parameters", plan.parameters, run.parameters),
        ("matmul FLOPs", plan.matmul_flops, run.matmul_flops),
        ("peak bytes of tensors", plan.peak_memory_bytes, run.peak_memory_bytes),
        *(
            (f"{kind}-parallel bytes sent", count, run.bytes_sent.get(kind, 0))
            for kind, count in plan.bytes_sent.items()
        ),
    ]
    print(f"{stage.layout}: one GPU of stage {stage.index}, unfused path")
    print(f"{'':30}{'plan':>24}{'dry run':>24}")
    for name, ours, theirs in rows:
        gap = "equal" if ours == theirs else f"{ours / max(theirs, 1) - 1:+.2%}"
        print(f"{name:30}{ours:24,}{theirs:24,}{gap:>10}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/dry-run", description=__doc__)
    parser.add_argument("config", nargs="?", default="llama3-30b", metavar="CONFIG")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--stage", type=int, help="unless set, each that may be the fullest")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    arguments = parser.parse_intermixed_args()
    try:
        every = unfused_stages(arguments.config, arguments.overrides)
    except UserError as error:
        parser.error(str(error))
    if arguments.stage not in (None, *range(len(every))):
        parser.error(f"--stage {arguments.stage}: the stages are 0 to {len(every) - 1}")
    distinct = {stage.index for stage in distinct_stages(every[0].settings, every[0].layout)}
    chosen = distinct if arguments.stage is None else {arguments.stage}

    runner, results = DryRunner(), []
    for index in sorted(chosen):
        plan, run = planned(every[index]), runner.step(every[index])
        results.append(
            {
                "stage": index,
                "plan": asdict(plan),
                "dry_run": asdict(run),
                "agree": agree(plan, run),
            }
        )
        if not arguments.json:
            _show(every[index], plan, run)
    if arguments.json:
        print(json.dumps(results))
    if all(result["agree"] for result in results):
        return 0
    print(f"The counts differ, or memory does by over {MEMORY_TOLERANCE:.0%}.", file=sys.stderr)
    return 1
