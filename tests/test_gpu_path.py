"""Training on `cuda`, on the emulated GPU, against the CPU and against undisturbed runs."""

import json

import psutil
import pytest

from outlast.run.journal import events as ev
from support.emulator import emulated
from support.runs import Run, faults, outlast

pytestmark = pytest.mark.slow

CALM = ["faults=[]", "recovery.standby=false", "checkpoint.memory_every_steps=0"]
ONE_NODE = [*CALM, "cluster={nodes: 1, ranks_per_node: 2, spares: 0}"]
SMALL = ["train={seq_len: 16, global_batch: 8, micro_batch: 2}", "model.layers=4"]


def finished(path, config, *overrides, on_gpu=True, **options):
    with Run(path) as run:
        run.start(config, *overrides, prefix=emulated() if on_gpu else (), **options).finish()
    assert {each.device for each in run.events(ev.Restored)} == {
        "Emulated GPU" if on_gpu else "CPU"
    }
    return run


def blamed(run):
    return [(each.cause, each.rank, each.suspect) for each in run.events(ev.Incident)]


def assert_identical(run, undisturbed):
    assert run.losses() == undisturbed.losses()
    assert run.state() == undisturbed.state()


def test_the_toy_trains_on_a_forked_rank_like_the_cpu_and_through_a_kill(run, tmp_path):
    steps, kill = "train.steps=12", faults({"kind": "kill", "step": 6, "rank": 0})
    run.start("toy", steps, kill, "checkpoint.memory_every_steps=1", prefix=emulated("--gpus", 1))
    run.until_attempt(1)
    assert psutil.Process(run.rank_pids()[0]).name() == "outlast-rank"
    run.finish()
    assert blamed(run) == [("crash", 0, "node0")]
    assert run.warnings() == []
    on_cpu = finished(tmp_path / "cpu", "toy", steps, *CALM, on_gpu=False)
    assert run.losses() == pytest.approx(on_cpu.losses(), abs=1e-4)

    # As where NVML fails: torchrun then asks the driver, after every check but that at the fork.
    asks_the_driver = {"PYTORCH_NVML_BASED_CUDA_CHECK": "0"}
    unforked = finished(tmp_path / "unforked", "toy", steps, *CALM, environment=asks_the_driver)
    assert ["ranks cannot be forked" in text for text in unforked.warnings()] == [True]
    assert blamed(unforked) == []
    assert_identical(run, unforked)

    assert "Emulated GPU" in json.loads(outlast("report", run.path, "--json").stdout)["peak_source"]


@pytest.fixture(scope="module")
def drill(tmp_path_factory):
    return finished(tmp_path_factory.mktemp("drill") / "run", "drill", "checkpoint.keep=4")


def test_the_drill_recovers_from_each_fault(drill):
    assert blamed(drill) == [
        ("crash", 1, "node1"),
        ("hang", 0, "node0"),
        ("node_lost", None, "node1"),
    ]
    assert [each.source for each in drill.events(ev.Restored)] == ["start", *["memory"] * 3]


def test_the_drill_ends_exactly_like_an_undisturbed_run(drill, tmp_path):
    assert_identical(drill, finished(tmp_path / "undisturbed", "drill", *ONE_NODE))


@pytest.mark.parametrize("start", [0, 40, 80, 120])
def test_the_drill_has_the_cpus_losses_from_one_checkpoint_to_the_next(drill, start, tmp_path):
    """Not from end to end: on any device, the toy grows a rounding error to 1e-3 in 70 steps."""
    config, path = "drill", tmp_path / "cpu"
    if start:
        outlast("fork", drill.path, "--at", start, "--output", path)
        config = path / "settings.yaml"
    on_cpu = finished(path, config, *ONE_NODE, f"train.steps={start + 40}", on_gpu=False)
    losses = [step["loss"] for step in on_cpu.steps()]
    assert losses == pytest.approx(drill.losses()[start : start + 40], abs=1e-4)


def test_an_interleaved_pipeline_of_tensor_groups_names_a_frozen_rank_and_a_stuck_stream(tmp_path):
    schedule = [*SMALL, "train.steps=10"]
    layout = [*schedule, *CALM, "parallel={tensor: 2, pipeline: 2, virtual_stages: 2}"]
    hangs = faults(
        {"kind": "freeze", "step": 4, "rank": 3}, {"kind": "stuck_stream", "step": 7, "rank": 1}
    )
    watched = ["watchdog.hang_seconds=5", "checkpoint.memory_every_steps=1", hangs]
    two_nodes = "cluster={nodes: 2, ranks_per_node: 2}"
    run = finished(tmp_path / "hung", "toy", *layout, two_nodes, *watched)
    assert blamed(run) == [("hang", 3, "node1"), ("hang", 1, "node0")]
    frozen, stuck = run.events(ev.Incident)
    assert "stopped" in frozen.evidence[1] and "it waits for nobody" in stuck.evidence[1]
    recorded = json.loads((run.directory.evidence(2) / "rank-0.flight.json").read_text())
    assert recorded["entries"][-1]["profiling_name"].startswith("nccl:")

    assert_identical(run, finished(tmp_path / "calm", "toy", *layout, "cluster.ranks_per_node=4"))
    on_cpu = finished(tmp_path / "cpu", "toy", *schedule, *CALM, on_gpu=False)
    assert run.losses() == pytest.approx(on_cpu.losses(), abs=1e-4)


def test_bf16_resumes_exactly_from_disk_and_from_memory(tmp_path):
    bf16 = [*SMALL, *CALM, "train.precision=bf16", "cluster.ranks_per_node=2"]
    finished(tmp_path / "resumed", "toy", *bf16, "train.steps=3")
    kill = ["checkpoint.memory_every_steps=1", faults({"kind": "kill", "step": 7, "rank": 1})]
    run = finished(tmp_path / "resumed", "toy", *bf16, "train.steps=9", *kill)
    assert [each.source for each in run.events(ev.Restored)] == ["start", "disk", "memory"]
    assert_identical(run, finished(tmp_path / "calm", "toy", *bf16, "train.steps=9"))
