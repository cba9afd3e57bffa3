"""Healthy runs with a check after every third step, against runs with none. All ranks are real."""

import json

import numpy as np
import pytest

from outlast.run.journal import events as ev
from support import callbacks
from support.in_turn import train_in_turn
from support.runs import Run
from support.shards import prepared

pytestmark = pytest.mark.slow

STEPS = 19
SMALL = ["model={layers: 4, hidden: 32, ffn: 64}", "train={seq_len: 16, micro_batch: 2}"]
EVERYTHING = {"class_path": f"{callbacks.__file__}:Everything", "args": {"decay": 0.001}}
JOLT = f"{callbacks.__file__}:Jolt"
# The ranks up to each step, and the settings.
CASES = {
    "resized": ({3: 4, 5: 1, 7: 3, STEPS: 2}, []),
    "interleaved": (
        {STEPS: 4},
        ["parallel={pipeline: 2, virtual_stages: 2}", "model.tied_embeddings=true"],
    ),
    "tensor, with callbacks": (
        {14: 4},
        [
            "parallel.tensor=2",
            "train.recompute=selective",
            f"train.callbacks={json.dumps([EVERYTHING, JOLT])}",
        ],
    ),
    "context": ({4: 2}, ["parallel.context=2", "train={precision: bf16, mask_documents: true}"]),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each case with and without checks. A few stretches of the easy text are noise."""
    folder = tmp_path_factory.mktemp("healthy")
    noise = "".join(map(chr, np.random.default_rng(0).integers(33, 127, 64)))
    text = prepared(folder / "text", [("abc " * 1200 + noise) * 4])
    plan = []
    for number, (sizes, overrides) in enumerate(CASES.values()):
        for every in (0, 3):
            common = [*SMALL, *overrides, f"data.paths=[{text}]", "train.global_batch=8"]
            common += ["optimizer={lr: 0.02, warmup_steps: 2}"]
            common += [f"run.dir={folder}/{number}-{every}", f"numerics.replay_every_steps={every}"]
            plan += [(ranks, [*common, f"train.steps={last}"]) for last, ranks in sizes.items()]
    train_in_turn(plan, folder)
    return {
        name: [Run(folder / f"{n}-{every}") for every in (0, 3)] for n, name in enumerate(CASES)
    }


@pytest.mark.parametrize("case", CASES)
def test_checks_change_no_bit_and_raise_no_alarm(runs, case):
    plain, checked = runs[case]
    assert plain.events(ev.Checked) == []
    checks = checked.events(ev.Checked)
    assert {check.outcome for check in checks} == {"passed"}
    last = max(CASES[case][0])
    assert {*range(0, last, 3), last} <= {check.step for check in checks}
    assert [check.trigger for check in checks].count("start") == len(CASES[case][0])
    assert checks[-1].trigger == "end"

    def told(run):
        return [(step.loss, step.grad_norm, step.metrics) for step in run.events(ev.Step)]

    assert told(checked) == told(plain)
    assert checked.state() == plain.state()


@pytest.mark.parametrize("case", ["resized", "interleaved"])
def test_a_spike_from_bad_data_is_put_down_to_the_data(runs, case):
    run = runs[case][1]
    norms = {step.step: step.grad_norm for step in run.events(ev.Step)}
    spikes = [check for check in run.events(ev.Checked) if check.trigger == "spike"]
    assert spikes
    for spike in spikes:
        assert norms[spike.step + 1] > norms[spike.step]
        assert (
            "on other devices" in spike.evidence[0] and "comes from the data" in spike.evidence[0]
        )
        assert spike.evidence[0] in [notice.text for notice in run.events(ev.Notice)]


def test_a_spike_that_a_callback_makes_is_not_put_down_to_the_hardware(runs):
    checks = runs["tensor, with callbacks"][1].events(ev.Checked)
    (spike,) = [check for check in checks if check.trigger == "spike"]
    assert spike.step == 12 and "left out the callbacks" in spike.evidence[0]
