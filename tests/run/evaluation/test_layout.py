"""The layout that `outlast eval` chooses for the devices that it finds."""

import os
from pathlib import Path

import pytest

from outlast.cli.evaluate import hide_busy_gpus
from outlast.launch.slurm.step_nodes import step_nodes
from outlast.run.errors import UserError
from outlast.run.evaluation.layout import Machine, evaluation_settings
from outlast.run.model.layout import Layout
from outlast.run.settings import load_settings
from support.nvml import GpuMachine

GB = 10**9


def chosen(recipe, gpus, memory=80, nodes=1, **overrides):
    values = {key.replace("__", "."): value for key, value in overrides.items()}
    machine = Machine(nodes, gpus, memory * GB, 32 * GB)
    settings, device = evaluation_settings(load_settings(recipe), values, machine, Path("/scratch"))
    return f"{Layout.of(settings, settings.ranks)} in {settings.train.precision} on {device}"


@pytest.mark.parametrize(
    ("recipe", "machine", "expected"),
    [
        ("llama3-30b", {"gpus": 8}, "TP 2, DP 4 in bf16 on cuda"),
        ("llama3-30b-fp8", {"gpus": 8, "nodes": 2}, "TP 2, DP 8 in bf16 on cuda"),
        ("llama3-30b", {"gpus": 8, "memory": 24}, "TP 8, DP 1 in bf16 on cuda"),
        ("llama3-30b", {"gpus": 3}, "PP 3, DP 1 in bf16 on cuda"),
        ("llama3-30b", {"gpus": 1}, "DP 1 in bf16 on cuda"),
        ("llama3-30b", {"gpus": 1, "nodes": 4, "memory": 40}, "PP 4, DP 1 in bf16 on cuda"),
        ("llama3-30b", {"gpus": 8, "train__seq_len": 131_072}, "TP 4, DP 2 in bf16 on cuda"),
        ("llama3-30b", {"gpus": 8, "parallel__pipeline": 3}, "PP 3, DP 2 in bf16 on cuda"),
        ("llama3-8b", {"gpus": 8}, "DP 8 in bf16 on cuda"),
        ("toy", {"gpus": 0}, "DP 1 in fp32 on cpu"),
        ("toy", {"gpus": 8, "train__device": "cpu"}, "DP 1 in fp32 on cpu"),
        ("toy", {"gpus": 0, "nodes": 2, "parallel__pipeline": 4}, "PP 4, DP 1 in fp32 on cpu"),
    ],
)
def test_a_replica_gets_the_fewest_gpus_that_hold_it(recipe, machine, expected):
    assert chosen(recipe, **machine) == expected


@pytest.mark.parametrize(
    ("recipe", "machine", "cause"),
    [
        ("llama3-30b", {"gpus": 0}, "on this host"),
        ("llama3-30b", {"gpus": 1, "memory": 40}, "on each GPU"),
        ("toy", {"gpus": 1, "parallel__tensor": 2}, "need 2 GPUs"),
        ("toy", {"gpus": 0, "train__device": "cuda"}, "need 1 GPU"),
        ("toy", {"gpus": 0, "parallel__tensor": "two"}, "parallel.tensor"),
        ("toy", {"gpus": 2, "train__micro_batch": 0}, "train.micro_batch"),
    ],
)
def test_what_cannot_run_here_is_refused(recipe, machine, cause):
    with pytest.raises(UserError, match=cause):
        chosen(recipe, **machine)


def test_srun_must_start_one_task_on_each_node(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "16")
    monkeypatch.setenv("SLURM_STEP_NODELIST", "n[1-2]")
    with pytest.raises(UserError, match="--ntasks-per-node=1"):
        step_nodes()


def test_gpus_that_are_in_use_are_left_out_or_refused(tmp_path, monkeypatch):
    machine = GpuMachine(tmp_path, gpus=4)
    machine.attach(monkeypatch)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,2,1,0")
    machine.set(3, memory_used=GB)  # the driver's own
    hide_busy_gpus(is_alone=False)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3,2,1,0"

    machine.set(0, pid=77)
    machine.set(2, memory_used=60 * GB)  # a process in another container
    with pytest.raises(UserError, match="GPUs 2, 0 are in use"):
        hide_busy_gpus(is_alone=False)
    hide_busy_gpus(is_alone=True)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == f"{machine.uuid(3)},{machine.uuid(1)}"

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(UserError, match=r"GPU 0 is in use .* --share-gpus"):
        hide_busy_gpus(is_alone=True)
