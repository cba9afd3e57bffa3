"""Programs that test_check_stage.py runs on the emulated GPU: `staged.py PROGRAM RESULT ARG…`."""

import gc
import json
import os
import sys
import threading
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from unittest import mock

from check_stage import command
from emulated_gpu import calls


def in_turn(folder, cases):
    """Several recipes in one process, which saves their imports and shares their kernels."""
    command.set_environment(command.settings_to_check("llama3-30b", []))
    from check_stage.rank import step_rank

    results = []
    for recipe, overrides, stage in json.loads(cases):
        settings = command.settings_to_check(recipe, [*overrides, f"run.dir={folder}/{recipe}"])
        with WatchedWarmUp(settings) as disturbed:
            results.append(asdict(step_rank(settings, stage)) | {"disturbed": disturbed})
        leave_world()
    return results


def leave_world():
    import torch
    from megatron.core import parallel_state
    from transformer_engine.pytorch import destroy_ub

    destroy_ub()
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()
    gc.unfreeze()
    gc.collect()
    torch.cuda.empty_cache()


def on_a_node(stage, recipe, *overrides):
    """One stage, with the compilers that it started and the graphs that Inductor had to build."""
    settings, started = command.settings_to_check(recipe, overrides), []
    command.set_environment(settings)
    from check_stage.rank import step_rank
    from torch._dynamo.utils import counters

    sys.addaudithook(lambda event, told: event == "subprocess.Popen" and started.append(told[1]))
    with WatchedWarmUp(settings) as disturbed:
        seen = step_rank(settings, int(stage))
    for thread in threading.enumerate():
        if thread.name == "kernels":
            thread.join()
    return asdict(seen) | {
        "disturbed": disturbed,
        "compilers": [str(words[0]) for words in started if "-o" in words],
        "graphs_built": counters["inductor"]["fxgraph_cache_miss"],
    }


class WatchedWarmUp:
    """Gives the names of whatever the warm-up changed. It starts from weights that are all NaN."""

    def __init__(self, settings):
        from outlast.run.settings.kernels import may_use_engine
        from outlast.train.entry.imports import import_training, run_imports

        run_imports(lambda: import_training("cuda", may_use_engine(settings)))
        from outlast.train import rank

        self.warm_up, self.disturbed = rank.warm_up, []
        self.patch = mock.patch.object(rank, "warm_up", self.run)

    def __enter__(self):
        self.patch.start()
        return self.disturbed

    def __exit__(self, *_):
        self.patch.stop()

    def run(self, trainer, batches):
        for ddp_chunk in trainer.ddp_chunks:
            for buffer in ddp_chunk.buffers:
                buffer.param_data.fill_(float("nan"))
        before = self.state(trainer)
        with calls.recording() as seen:
            self.warm_up(trainer, batches)
        self.disturbed += [name for name, now in self.state(trainer).items() if now != before[name]]
        talks = {call.name.lower() for call in seen if call.kind == "collective"}
        if trainer.settings.parallel.context == 1:  # ring attention sends within its stage
            self.disturbed += [name for name in talks if "send" in name or "recv" in name]

    def state(self, trainer):
        import torch
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        def bits(tensors):  # of a large one, the emulated GPU holds no values
            return [each.view(torch.uint8)[: 1 << 19].cpu().numpy().tobytes() for each in tensors]

        buffers = [buffer for ddp_chunk in trainer.ddp_chunks for buffer in ddp_chunk.buffers]
        groups = [group for ddp_chunk in trainer.ddp_chunks for group in ddp_chunk.bucket_groups]
        tracked = get_cuda_rng_tracker().get_states().values()
        return {
            "weights": bits(buffer.param_data for buffer in buffers),
            "gradients": bits(buffer.grad_data for buffer in buffers),
            "generators": bits([torch.get_rng_state(), torch.cuda.get_rng_state(), *tracked]),
            "NanWatch": bits([trainer.nans._flags]),
            "gathers": [group.param_gather_dispatched for group in groups],
            "hooks": [
                len(ddp_chunk.remove_forward_pre_hook_handles) for ddp_chunk in trainer.ddp_chunks
            ],
        }


def spoiled(*arguments):
    """The command, on a product with one fault for each check but the GIL's."""
    from outlast.train.entry import imports

    import_training, never_freed = imports.import_training, []

    def import_and_spoil(*options):
        import_training(*options)
        import torch

        from outlast.train import private, rank
        from outlast.train.model import nan_watch

        private.lending_groups = private.sum_gradient_norm_over_world = lambda _: nullcontext()
        nan_watch.NanWatch.observe = lambda watch, *_: watch._flags.tolist()
        rank.warm_up = lambda *_: never_freed.append(torch.empty(1 << 29, device="cuda"))

    imports.import_training = import_and_spoil
    return command.main(arguments)


if __name__ == "__main__":
    program, result, *arguments = sys.argv[1:]
    Path(result).write_text(json.dumps(globals()[program](*arguments)))
    sys.stdout.flush()
    os._exit(0)  # unloading torch takes seconds
