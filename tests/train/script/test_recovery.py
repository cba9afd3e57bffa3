"""A script with plain DDP, FSDP2 and HSDP, through real failures."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils._pytree import tree_map_only

from outlast.run.journal import events as ev
from support.disturbed import STOP_AT, ScriptRun
from support.emulator import PROGRAMS, emulated
from support.runs import PATIENCE, SCRIPTS, outlast

pytestmark = pytest.mark.slow

SCRIPT, STEPS = SCRIPTS / "stateful.py", 11
RANKS = 3  # with two, the order of a sum does not matter, and so nor do DDP's buckets


def without_outlast(folder, ranks, *arguments, prefix=(), script=SCRIPT):
    """Runs the script as torchrun would, but with a rendezvous that listens nowhere."""
    shared = {"INIT_METHOD": f"file://{folder}/store", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
    command = [*prefix, sys.executable, script, folder / "plain", *map(str, arguments)]
    processes = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": n, "LOCAL_RANK": n})
        for n in map(str, range(ranks))
    ]
    assert [each.wait(PATIENCE) for each in processes] == [0] * ranks
    return ended(folder / "plain", ranks)


def ended(prefix, ranks):
    return [torch.load(f"{prefix}-{rank}.pt") for rank in range(ranks)]


def assert_same(found, expected):
    """Compares bit for bit. Of an optimizer's groups, which hold text, only the rates."""

    def numbers(state):
        optimizers = {name: each for name, each in state.items() if name.endswith("_optimizer")}
        rates = {name: each["param_groups"][0]["lr"] for name, each in optimizers.items()}
        return state | {name: (each["state"], rates[name]) for name, each in optimizers.items()}

    torch.testing.assert_close(
        list(map(numbers, found)), list(map(numbers, expected)), rtol=0, atol=0
    )


@pytest.fixture(scope="module")
def disturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disturbed")
    with ScriptRun(folder / "run", [SCRIPT, folder / "out", STEPS], nodes=RANKS) as run:
        run.disturb()
        run.ended = ended(folder / "out", RANKS)
        run.disturbed_steps = run.steps()
        yield run


def test_a_disturbed_run_ends_as_the_script_does_without_outlast(disturbed, tmp_path):
    assert_same(disturbed.ended, without_outlast(tmp_path, RANKS, STEPS))


def test_metrics_are_means_over_the_ranks_that_give_them(disturbed):
    assert [each["metrics"] for each in disturbed.disturbed_steps] == [
        {"last": 7, "rank": 1}
    ] * STEPS


def test_only_rank_0_is_shown_and_each_of_its_lines_once(disturbed):
    lines = [line for line in disturbed.first_output.splitlines() if "this is rank" in line]
    assert all("rank 0: this is rank 0 at step" in line for line in lines)
    assert [int(line.split()[-1]) for line in lines] == [1, 2, 3, 3, 4, 5, 6, 6, 7, 8, 9]


def test_what_is_replicated_is_stored_once_and_evenly(disturbed):
    listed = json.loads(outlast("checkpoints", disturbed.path, "--json").stdout)
    assert [(each["step"], each["valid"]) for each in listed] == [(STOP_AT, True), (STEPS, True)]
    checkpoint = disturbed.directory.checkpoints.open(STEPS)
    shards = [checkpoint.snapshot(rank) for rank in range(RANKS)]

    def stored(name):
        return [len(each.tensor_bytes(name)) for each in shards if name in each.tensor_names]

    for name in ("ddp", "fsdp", "hsdp"):
        assert sum(stored(f"{name}/4.weight")) == 101 * 101 * 4
        assert sum(stored(f"{name}_optimizer/state/4.weight/exp_avg")) == 101 * 101 * 4
    assert sum(stored("average/module.4.weight")) == 101 * 101 * 4
    assert stored("loader/seen") == [4096 * 4] * RANKS
    sizes = [shard.bytes for shard in checkpoint.manifest.shards]
    assert max(sizes) < 1.1 * min(sizes)


def test_torch_loads_its_export(disturbed, tmp_path):
    outlast("export", disturbed.path, "--output", tmp_path / "state")
    expected = {name: each for name, each in disturbed.ended[0].items() if name != "loader"}
    state = tree_map_only(torch.Tensor, torch.zeros_like, expected)
    own = {"step": 0, "ranks": {"2": {"loader": {"seen": torch.zeros(4096)}}}}
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state | {"outlast": own}, checkpoint_id=tmp_path / "state")
    assert_same([state], [expected])
    assert (own["step"], own["ranks"]["2"]["loader"]["seen"].argmax()) == (STEPS, 3)
    refused = outlast("export", disturbed.path, "--format=hf", "--output=x", status=2)
    assert "a script's state" in refused.stderr


def test_it_goes_on_with_fewer_ranks_only_if_it_says_that_it_can(disturbed):
    disturbed.go("cluster.nodes=1", "cluster.spares=0").finish(status=2)
    assert "saved by 3 ranks, and the run now has 1" in disturbed.output
    disturbed.environment["RESIZABLE"] = "1"
    disturbed.go("cluster.nodes=2", "cluster.spares=0").finish()
    assert disturbed.events(ev.Restored)[-1].step == STEPS
    assert disturbed.status()["state"] == "finished"
    assert_same(ended(disturbed.script[1], 2), disturbed.ended[:2])


def test_an_unusual_script_that_has_finished_can_be_run_for_longer(tmp_path):
    script = [SCRIPTS / "unusual.py", tmp_path / "out", 5]
    overrides = "cluster.spares=0", "checkpoint.memory_every_steps=2"
    with ScriptRun(tmp_path / "run", script, *overrides) as run:
        run.go().finish()
        assert (run.status()["state"], run.directory.checkpoints.steps()) == ("finished", [4])
        assert "step 5 is not saved, since the weights changed after it" in run.output
        script[-1] = 8
        run.go().finish()
    expected = without_outlast(tmp_path, 2, 8, script=script[0])
    torch.testing.assert_close(ended(tmp_path / "out", 2), expected, rtol=0, atol=0)


def test_on_emulated_gpus_it_ends_alike_and_the_stream_sanitizer_finds_no_race(tmp_path):
    on_gpus = emulated("--machine", tmp_path / "machine")
    script = [PROGRAMS / "sanitized_script.py", tmp_path / "out", STEPS, "ddp,fsdp"]
    with ScriptRun(tmp_path / "run", script, prefix=on_gpus) as run:
        run.disturb()
    assert {each.device for each in run.events(ev.Restored)} == {"Emulated GPU"}
    assert run.first_output.count("snapshot begun") == STOP_AT
    expected = without_outlast(tmp_path, 2, STEPS, "ddp,fsdp", prefix=on_gpus)
    assert_same(ended(tmp_path / "out", 2), expected)


def test_the_sanitizer_finds_a_race_when_the_optimizer_does_not_wait(tmp_path):
    script = [PROGRAMS / "sanitized_script.py", "--without-wait", tmp_path / "out", 3, "ddp"]
    alone = "cluster.spares=0", "recovery.max_restarts=0"
    with ScriptRun(tmp_path / "run", script, *alone, nodes=1, prefix=emulated()) as run:
        run.go().until(lambda: "_foreach_copy_" in run.output)
    assert "CSAN detected a possible data race" in run.output and "_foreach_lerp_" in run.output
