"""`python -m gpu_check.rank PART DEVICE KERNELS FILE`: one part, set up as a run's only rank."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from outlast.run.link.messages import Device
from outlast.run.model.layout import Layout
from outlast.run.runtime.environment import training_environment
from outlast.run.settings import Settings, load_settings
from outlast.run.settings.kernels import may_use_engine
from outlast.train.entry.imports import import_training, run_imports

_SHAPES = {
    "slice": ["model.layers=4", "model.vocab=256", "train.global_batch=8"],
    # Stock attention keeps whole score matrices: about 20 GB a layer.
    "stock": ["model.layers=1", "model.vocab=256", "train.global_batch=8"],
    "replay": ["model.layers=2", "model.vocab=32000", "train.global_batch=1"],
    "gradients": ["model.layers=2", "model.vocab=32000", "train={seq_len: 4096, global_batch: 2}"],
}


def settings_of(part: str, device: Device, kernels: str) -> Settings:
    common = ["train.precision=bf16", f"train.device={device}", f"train.kernels={kernels}"]
    if device == "cpu":
        return load_settings("toy", [*common, "train.global_batch=8"])
    alone = [
        "parallel={tensor: 1, pipeline: 1, context: 1, virtual_stages: 1}",
        "cluster={nodes: 1, spares: 0, min_nodes: 1, ranks_per_node: 1}",
    ]
    return load_settings("llama3-30b", [*common, *alone, *_SHAPES[part]])


def main(part: str, kind: Device, kernels: str, results: Path) -> None:
    settings = settings_of(part, kind, kernels)
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    for name, value in (training_environment(settings, kind) | loopback).items():
        os.environ.setdefault(name, value)
    os.environ["LOCAL_RANK"] = "0"
    run_imports(lambda: import_training(kind, may_use_engine(settings)))
    import torch.distributed as dist

    from outlast.train.setup.groups import claim_device, join_world, split_world

    from . import numerics, replay, speed

    device = claim_device(kind, 0)
    join_world(dist.HashStore(), 0, 1, device, 600)
    split_world(Layout.of(settings, 1), settings.run.seed, 600)
    parts = {"slice": speed.our_layers, "stock": speed.stock_layers, "gradients": numerics.check}
    parts["replay"] = replay.check
    with results.open("a") as file:
        for result in parts[part](settings, device):
            print(json.dumps(asdict(result)), file=file, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], "cpu" if sys.argv[2] == "cpu" else "cuda", sys.argv[3], Path(sys.argv[4]))
