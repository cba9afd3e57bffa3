"""A step's breakdown on four CPU ranks, with a delay in one of them, and on the emulated GPU."""

import json

import pytest

from outlast.report.ledger.ledger import read_ledger
from outlast.run.directory import RunDirectory
from outlast.run.journal.parts import OWN_WORK, TRAFFIC
from support.emulator import PROGRAMS, run_emulated
from support.in_turn import train_in_turn
from support.runs import TINY, faults

pytestmark = pytest.mark.slow

DELAY = 0.6
LINK_DELAY = 0.02
TENSOR, PIPELINE = "parallel.tensor=2", "parallel.pipeline=2"


def delay(kind, rank, seconds=DELAY):
    return faults({"kind": kind, "rank": rank, "step": 1, "seconds": seconds})


CASES = {
    "data": [TENSOR, delay("slow_data", 1)],
    "compute": [TENSOR, delay("slow", 2)],
    "link": [TENSOR, delay("slow_link", 3, LINK_DELAY)],
    "stages": [PIPELINE, "parallel.context=2", delay("slow", 3)],
    "interleaved": [PIPELINE, "parallel.virtual_stages=2", "model.layers=4", "train.micro_batch=1"],
}
CASES["interleaved"].append(delay("slow", 0))


@pytest.fixture(scope="module")
def ledgers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("breakdown")
    shared = [*TINY, "train.steps=3"]
    runs = [(4, [*shared, *own, f"run.dir={folder / name}"]) for name, own in CASES.items()]
    train_in_turn(runs, folder)
    return {name: read_ledger(RunDirectory(folder / name)) for name in CASES}


@pytest.fixture
def seen(ledgers):
    return {name: ledger.breakdowns.current() for name, ledger in ledgers.items()}


def excess(breakdown, part):
    return breakdown.slowest[part].seconds - breakdown.slowest[part].usual


@pytest.mark.parametrize("name", CASES)
def test_every_stages_parts_sum_to_the_step_that_the_journal_has(ledgers, seen, name):
    steps = ledgers[name].kept_steps[1:]
    assert seen[name].steps == len(steps) == 2
    step = sum(each.speed.step_seconds for each in steps) / len(steps)
    for stage in seen[name].by_stage:
        assert sum(stage.values()) == pytest.approx(seen[name].seconds, rel=0.02)
        assert sum(stage.values()) - stage["saving"] == pytest.approx(step, rel=0.05)


@pytest.mark.parametrize(("name", "part", "rank"), [("data", "data", 1), ("compute", "forward", 2)])
def test_a_slow_rank_shows_in_its_own_work_and_not_as_a_slow_link(seen, name, part, rank):
    breakdown = seen[name]
    assert breakdown.slowest[part].rank == rank
    assert excess(breakdown, part) == pytest.approx(DELAY, rel=0.25)
    assert all(excess(breakdown, other) < DELAY / 4 for other in OWN_WORK if other != part)
    # The three other ranks wait for it, but in each group one member arrives last and does not.
    assert sum(breakdown.parts.get(each, 0) for each in TRAFFIC) > 0.8 * DELAY * 3 / 4
    assert breakdown.transfer["data_parallel"] < DELAY / 2


def test_a_slow_link_makes_its_whole_group_wait_and_adds_to_nobodys_work(seen):
    breakdown = seen["link"]
    transfers = 2 * 2 * 8  # at least: micro-batches, layers, and gathers and scatters
    slowest = breakdown.slowest["tensor_parallel"]
    assert slowest.rank in (2, 3)  # its partner waits as long as it does
    assert breakdown.transfer["tensor_parallel"] > slowest.usual + 0.8 * transfers * LINK_DELAY
    assert all(excess(breakdown, part) < DELAY / 4 for part in OWN_WORK)


def test_each_layout_has_its_own_kinds_of_traffic(seen):
    def waits(name):
        return set(seen[name].stages) - {*OWN_WORK, "sync"}

    in_a_pipeline = {"pipeline_parallel", "bubble", "data_parallel"}
    assert waits("data") == {"tensor_parallel", "data_parallel"}
    assert waits("stages") == {*in_a_pipeline, "context_parallel"}
    assert waits("interleaved") == in_a_pipeline


@pytest.mark.parametrize(("name", "slow", "rank"), [("stages", 1, 3), ("interleaved", 0, 0)])
def test_a_delay_while_the_pipeline_fills_is_the_other_stages_bubble(seen, name, slow, rank):
    breakdown = seen[name]
    assert (breakdown.slowest_stage, breakdown.slowest["forward"].rank) == (slow, rank)
    assert breakdown.stages["bubble"][1 - slow] > 0.8 * DELAY / 2


def test_delays_change_no_loss(ledgers):
    data, compute, link = ([s.loss for s in ledgers[name].kept_steps] for name in list(CASES)[:3])
    assert data == compute == link


def test_on_a_gpu_a_measured_step_adds_events_but_no_wait_and_no_launch(tmp_path):
    program = PROGRAMS / "breakdown_calls.py"
    settings = [*TINY, "train.steps=8", "train.kernels=torch", f"run.dir={tmp_path / 'run'}"]
    counts = json.loads(run_emulated("python", program, *settings).stdout.splitlines()[-1])
    breakdown = read_ledger(RunDirectory(tmp_path / "run")).breakdowns.current()
    assert (breakdown.steps, breakdown.step) == (3, 6), "steps 2, 3 and 6 are measured"
    measured, other = counts["6"], counts["7"]
    assert measured.pop("event") > other.pop("event", 0) + 2 * 4
    assert measured == other and other["wait"] > 0
    # Recording the calls takes some time that is outside every part.
    assert sum(breakdown.parts.values()) == pytest.approx(breakdown.seconds, rel=0.1)
