"""A whole recipe at toy size: pre-training, a long-context stage, a cool-down and the export."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from outlast.report.publish.gauges import Gauges
from outlast.run.checkpoint.stored import CheckpointReader
from outlast.run.journal import events as ev
from outlast.run.model.arithmetic import flops_per_token
from outlast.run.model.weights import Region, weight_shapes
from support.in_process import in_process, outlast
from support.runs import TINY, Run
from support.runs import outlast as in_a_process
from support.shards import numbered, prepared

pytestmark = pytest.mark.slow

END_OF_TEXT = 256
LONG = """
extends: toy
model:
  rope_theta: 1000
  rope_scaling: {factor: 4, original_seq_len: 16}
train: {steps: 3, seq_len: 48, global_batch: 2, micro_batch: 1, mask_documents: true}
parallel: {context: 2}
cluster: {ranks_per_node: 2}
"""
COOL_DOWN = """
train: {tokens: 512, seq_len: 64}
optimizer: {final_lr_fraction: 0}
parallel: {context: 1}
cluster: {ranks_per_node: 1}
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Steps 1 to 6 have 16 tokens to a sequence, 7 to 9 have 48, and 10 to 13 have 64."""
    folder = tmp_path_factory.mktemp("stages")
    data = prepared(folder / "text", numbered("text", 1000))
    first = [*TINY, f"data.paths={data}", "train={steps: 6, device: cpu}", "model.init_std=0.2"]
    first += ["checkpoint={every_steps: 1, keep: 9}", "recovery.standby=false"]
    first += ["data={validate_every_steps: 3, validation_sequences: 2}", "optimizer.warmup_steps=2"]
    with ExitStack() as stack:
        short, long, cool = (stack.enter_context(Run(folder / n)) for n in ("a", "b", "c"))
        short.start("toy", *first).finish()
        for source, run, step, name, recipe in [
            (short, long, 6, "long.yaml", LONG),
            (long, cool, 9, "cool-down.yaml", COOL_DOWN),
        ]:
            (folder / name).write_text(recipe)
            options = "--at", step, "--output", run.path, "--recipe", folder / name
            in_process("fork", source.path, *options)
            run.start(str(run.directory.settings)).finish()
        yield SimpleNamespace(short=short, long=long, cool=cool)


def batch(run, step):
    rows = json.loads(outlast("batch", run.path, "--step", step, "--json").stdout)
    return [row["tokens"] for row in rows]


def state(run, step):
    """The masters and both moments, each as one vector."""
    checkpoint = run.directory.checkpoints.open(step)
    reader = CheckpointReader(checkpoint, checkpoint.verify())
    shapes = weight_shapes(run.directory.read_settings().model)
    matrices = [Region(name, 0, 0, *shape) for name, shape in shapes.items() if "proj" in name]
    return [
        np.concatenate([reader.read(region, part).ravel() for region in matrices]).astype(float)
        for part in ("master", "exp_avg", "exp_avg_sq")
    ]


def test_the_first_long_step_is_an_adam_step_from_the_sources_weights_and_moments(runs):
    (weights, mean, square), after = state(runs.short, 6), state(runs.long, 7)
    adam, rate = runs.short.directory.read_settings().optimizer, runs.long.events(ev.Step)[0].lr
    gradient = (after[1] - adam.beta1 * mean) / (1 - adam.beta1)
    expected = adam.beta2 * square + (1 - adam.beta2) * gradient**2
    np.testing.assert_allclose(after[2], expected, rtol=1e-4)
    direction = after[1] / (1 - adam.beta1**7)
    direction /= np.sqrt(after[2] / (1 - adam.beta2**7)) + adam.eps
    expected = weights * (1 - rate * adam.weight_decay) - rate * direction
    np.testing.assert_allclose(after[0], expected, atol=rate * 1e-3)


@pytest.mark.parametrize(
    ("step", "length", "theta", "factor"), [(6, 16, 500_000, None), (8, 48, 1000, 4)]
)
def test_an_export_has_the_rope_and_length_of_its_step(runs, tmp_path, step, length, theta, factor):
    in_a_process("export", runs.long.path, "--step", step, "--output", tmp_path / "hf")
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert (config["max_position_embeddings"], config["rope_theta"]) == (length, theta)
    assert (config["rope_scaling"] or {}).get("factor") == factor


def test_transformers_gives_the_next_steps_loss_for_an_export(runs, transformers, tmp_path):
    in_a_process("export", runs.long.path, "--step", 8, "--output", tmp_path / "hf")
    losses = []
    for row in batch(runs.long, 9):
        inputs, labels = np.array(row[:-1]), np.array(row[1:])
        for document in np.split(np.arange(48), np.flatnonzero(inputs[:-1] == END_OF_TEXT) + 1):
            transformers("logits", tmp_path / "hf", inputs[document].tolist(), tmp_path / "z.npy")
            chances = torch.from_numpy(np.load(tmp_path / "z.npy")).log_softmax(-1).numpy()
            losses += list(-chances[np.arange(len(document)), labels[document]])
    assert np.mean(losses) == pytest.approx(runs.long.steps()[-1]["loss"], abs=1e-4)


def test_what_counts_goes_on_across_the_stages(runs):
    rates = [step.lr for run in vars(runs).values() for step in run.events(ev.Step)]
    assert np.array(rates[5:]) / rates[5] == pytest.approx([1, 1, 1, 1, 0.75, 0.5, 0.25, 0])
    gauges = Gauges()
    for event in runs.cool.events():
        gauges.apply(event)
    assert gauges.step["tokens"] == 6 * 8 * 16 + 3 * 2 * 48 + 4 * 2 * 64
    report, model = runs.cool.report(), runs.cool.directory.read_settings().model
    assert report["flops_per_token"] == flops_per_token(model, 64)
    assert [step for step, _ in report["validation"]["text"]] == [12, 13]
    assert [step for step, _ in report["validation_conditions"]["text"]] == [12]
    assert batch(runs.cool, 2) == batch(runs.short, 2)
    assert batch(runs.cool, 8) == batch(runs.long, 8)


def test_the_cool_downs_checkpoints_are_averaged(runs, tmp_path):
    in_a_process("export", runs.cool.path, "--average", "11,12,13", "--output", tmp_path / "hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["max_position_embeddings"] == 64
