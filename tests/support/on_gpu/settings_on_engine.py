"""Takes a step with each of many settings, as one rank of their world, and says how it went."""

# ruff: noqa: E402

import gc
import json
import os
import sys
import warnings
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest import mock

from outlast.run.model.layout import Layout
from outlast.run.settings import Settings
from outlast.train.entry.imports import import_training

os.environ.update(TORCHDYNAMO_DISABLE="1", NVTE_ALLOW_NONDETERMINISTIC_ALGO="0")
warnings.simplefilter("ignore")
import_training("cuda")
sys.path.append(str(Path(__file__).parents[2]))

import numpy as np
import torch
import torch.distributed as dist
from emulated_gpu import alone, calls
from megatron.core import parallel_state
from megatron.core.fp8_utils import is_float8tensor
from transformer_engine.pytorch import Float8Quantizer, destroy_ub

from outlast.run.checkpoint.snapshot import Snapshot
from outlast.train import private
from outlast.train.checkpoint.state import ShardedState
from outlast.train.data.batches import Batches
from outlast.train.model.initial import SeededWeights
from outlast.train.replay.passes import Replayer
from outlast.train.replay.redo import Redo
from outlast.train.setup.groups import claim_device, join_world, split_world
from outlast.train.trainer import Trainer
from support.staging import OneSlot


@contextmanager
def built(settings, ranks, rank):
    layout, device = Layout.of(settings, ranks), claim_device("cuda", 0)
    join_world(alone.store(), rank, ranks, device, 60)
    try:
        split_world(layout, settings.run.seed, 60)
        kernels = settings.train.kernels
        batches = Batches(settings, layout, kernels, SimpleNamespace(end_of_text=0), device)
        text = np.arange(settings.train.seq_len + 1) % 7
        batch = batches.any_samples(lambda _: text, range(settings.train.global_batch))
        with calls.recording() as building:
            trainer = Trainer(settings, layout, kernels, device)
        yield trainer, ShardedState(trainer, settings.model), batch, building
    finally:
        destroy_ub()
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def step(settings, ranks, rank):
    try:
        with built(settings, ranks, rank) as (trainer, state, batch, _):
            state.resume(0)
            with calls.recording() as seen:
                trainer.compute_gradients(batch)
                trainer.update(1e-3)
            return {
                "error": None,
                "chunks": [len(chunk.decoder.layers) for chunk in trainer.chunks],
                "parameters": sum(p.numel() for each in trainer.chunks for p in each.parameters()),
                "user_buffer_sums": sum("userbuffers_fp16_sum" in call.name for call in seen),
            }
    except (ValueError, RuntimeError, AssertionError) as error:
        return {"error": repr(error)}


def replay(settings, ranks, rank):
    """What the check for silent corruption sends, and its peak memory against a step's."""
    gc.collect()
    with built(settings, ranks, rank) as (trainer, state, batch, _):
        replayer = Replayer(trainer)
        state.resume(0)

        def peak(work):
            torch.cuda.reset_peak_memory_stats()
            work()
            return torch.cuda.max_memory_allocated()

        def train():
            trainer.compute_gradients(batch)
            trainer.update(1e-3)

        train()
        peaks = {"step": peak(train)}
        replayer.gather_weights()
        with calls.recording() as seen:
            peaks["real"] = peak(lambda: replayer.real_weights(batch[0]))
            peaks["fixed"] = peak(lambda: replayer.fixed_weights(batch[0]))
        peaks["next step"] = peak(train)
        redo = Redo(trainer)

        def at_a_spike(norm):
            with redo.gradients_kept():
                redo.values(batch)
                replayer.real_weights(batch[0])

        gc.collect()
        gc.disable()  # as in training
        held = torch.cuda.memory_allocated()
        with trainer.showing_norm(at_a_spike):
            peaks["spike"] = peak(train)
        replayer.fixed_weights(batch[0])
        peaks["step after it"] = peak(train)
        leaked = torch.cuda.memory_allocated() - held
        gc.enable()
        sent = {call.name for call in seen if call.kind == "collective" or "userbuf" in call.name}
        return {"peaks": peaks, "sent": sorted(sent), "calls": len(seen), "leaked": leaked}


def restore(settings, ranks, rank):
    """What restoring does to the masters, and what is cast to fp8."""
    with built(settings, ranks, rank) as (trainer, state, _, building):
        seeded, cast = SeededWeights(settings.model, settings.run.seed), []
        state.load_part("master", seeded.read)
        real_cast = Float8Quantizer.update_quantized

        def spy(quantizer, source, target):
            cast.append(source.clone())
            return real_cast(quantizer, source, target)

        with mock.patch.object(Float8Quantizer, "update_quantized", spy):
            state.resume(0)
        shards = list(private.master_shards(trainer.optimizer.chained_optimizers[0]))
        masters = [master for *_, master in shards]
        expected = np.concatenate([seeded.read(block.region).ravel() for block in state.blocks])
        of_fp8 = [master for weight, _, master in shards if is_float8tensor(weight)]

        def contents(tensors):
            return sorted(tensor.bfloat16().tolist() for tensor in tensors)

        return {
            "exact": np.array_equal(torch.cat(masters).cpu().numpy(), expected),
            "spare_bytes": sum(m.untyped_storage().nbytes() - m.nbytes for m in masters),
            "fp8_shards": len(of_fp8),
            "cast_from_masters": contents(cast) == contents(of_fp8),
            "waits_in_building": sum(call.kind == "wait" for call in building),
            "gathered_bytes": sum(
                bucket.param_data.nbytes
                for ddp_chunk in trainer.ddp_chunks
                for buffer in ddp_chunk.buffers
                for bucket in buffer.buckets
            ),
        }


def snapshot(settings, ranks, rank):
    """What a snapshot leaves out after a step, and whether a pinned slot can be enlarged."""
    with built(settings, ranks, rank) as (trainer, state, batch, _), TemporaryDirectory() as folder:
        kept, grown = {"history": torch.ones(1, device="cuda")}, torch.arange(99_999, device="cuda")
        state.track({"Keeper": SimpleNamespace(state_dict=kept.copy, load_state_dict=kept.update)})
        state.resume(0)
        slot = OneSlot(Path(folder, "slot"), state, rank, ranks, trainer.device)
        slot.stage()
        trainer.compute_gradients(batch)
        trainer.update(1e-3)
        kept["history"] = grown
        state.load_own(Snapshot(slot.stage()))
        (chunk,), (outer,) = trainer.chunks, trainer.optimizer.chained_optimizers
        others = chunk.state_dict().keys() - dict(chunk.named_parameters()).keys()
        others = {name: chunk.state_dict()[name] for name in others}
        stored = set(map(id, state.tensors()))
        moments = [each for own in outer.optimizer.state.values() for each in own.values()]
        return {
            "extra_state": {n: 0 if each is None else len(each) for n, each in others.items()},
            "moments_are_stored": [id(each) in stored for each in moments],
            "grew": kept["history"] is not grown and torch.equal(kept["history"], grown),
        }


if __name__ == "__main__":
    asked, answers = map(Path, sys.argv[1:])
    jobs = {"step": step, "replay": replay, "restore": restore, "snapshot": snapshot}
    results = [
        jobs[job](Settings.model_validate(settings), ranks, rank)
        for job, settings, ranks, rank in json.loads(asked.read_text())
    ]
    answers.write_text(json.dumps(results))
    os._exit(0)  # unloading torch takes seconds
