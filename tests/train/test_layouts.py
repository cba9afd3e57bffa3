"""Every way to split the work trains the same model as one rank does."""

import gzip
import json
import math

import pytest

from outlast.run import requests
from outlast.run.checkpoint.snapshot import ADAM_PARTS
from outlast.run.directory import RunDirectory
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_events
from support.in_turn import train_in_turn

pytestmark = pytest.mark.slow

TP, PP, CP = "parallel.tensor=2", "parallel.pipeline=2", "parallel.context=2"
INTERLEAVED, SMALL_BUCKETS = "parallel.virtual_stages=2", "parallel.bucket_size=5000"
MICRO_1, MICRO_2, MICRO_8 = (f"train.micro_batch={size}" for size in (1, 2, 8))
NO_OVERLAP, NO_SP = "parallel.overlap_data=false", "parallel.sequence=false"
SELECTIVE, FULL = "train.recompute=selective", "train.recompute=full"
BF16_GRADIENTS, NORMS = "train.gradient_precision=bf16", "numerics.norms_every_steps=3"

# Wide initial weights make attention matter from the first step.
COMMON = [
    "model={hidden: 32, ffn: 64, init_std: 0.2}",
    "train={seq_len: 32, global_batch: 8, micro_batch: 4}",
    "data={validate_every_steps: 7, validation_sequences: 7}",
]
MODELS = {
    "plain": [],
    "options": ["model.tied_embeddings=true", "train.mask_documents=true", "train.z_loss=0.01"],
    "deep": ["model.layers=10", "train.global_batch=17", "train.seq_len=8"],
    "uneven": ["model.layers=7", "model.tied_embeddings=true", "train.seq_len=8"],
    "qwen3": ["model.qk_norm=true", "model.head_dim=12", "train.seq_len=8"],
}
# After step 10, each run resumes in the next layout of its model.
LAYOUTS = {
    "plain": {
        "dp2": (2, [MICRO_2, SMALL_BUCKETS]),
        "tp2-without-sp": (2, [TP, NO_SP, NO_OVERLAP]),
        "pp4": (4, ["parallel.pipeline=4", MICRO_1]),
        "cp2": (2, [CP]),
        "tp2-pp2": (4, [TP, PP, SELECTIVE]),
        "dp3-padded": (3, [MICRO_2]),
        "pp2-interleaved-dp2": (4, [PP, INTERLEAVED, MICRO_2, SMALL_BUCKETS]),
        "tp2-cp2": (4, [TP, CP, FULL, MICRO_8]),
    },
    "options": {
        "tp2-dp2": (4, [TP, SMALL_BUCKETS]),
        "pp2-dp2": (4, [PP, MICRO_2, FULL, SMALL_BUCKETS]),
        "cp2-dp2": (4, [CP, SELECTIVE, NO_OVERLAP]),
        "tp2-pp2-interleaved": (4, [TP, PP, INTERLEAVED, FULL]),
        "pp2-interleaved-cp2": (4, [PP, INTERLEAVED, CP, NO_OVERLAP]),
    },
    # The 30B recipe's schedule after a shrink: nine micro-batches, one of them padding.
    "deep": {"pp2-5-chunks-dp2": (4, [PP, "parallel.virtual_stages=5", MICRO_1])},
    "uneven": {
        "pp3": (3, ["parallel.pipeline=3", MICRO_2]),
        "pp2-3-chunks-dp2": (4, [PP, "parallel.virtual_stages=3", MICRO_2, SMALL_BUCKETS]),
    },
    # Each tensor-parallel rank has the whole of QK-norm's weights, and a part of their gradients.
    "qwen3": {
        "tp2-dp2-without-sp": (4, [TP, NO_SP, SMALL_BUCKETS]),
        "tp2-pp2-interleaved": (4, [TP, PP, INTERLEAVED, SELECTIVE]),
        "tp2-cp2": (4, [TP, CP, FULL]),
    },
}
CASES = [(model, name) for model, layouts in LAYOUTS.items() for name in layouts]
BF16 = {
    "tp2-dp2": [TP, SMALL_BUCKETS],
    "pp2-interleaved-dp2": [PP, INTERLEAVED, MICRO_2, SMALL_BUCKETS, "model.tied_embeddings=true"],
    "uneven-bf16-gradients": [PP, INTERLEAVED, MICRO_2, BF16_GRADIENTS, NORMS, *MODELS["uneven"]],
}
STEERED = {"steered": (1, []), "steered-split": (4, [TP, PP, INTERLEAVED])}
SWITCH, END = 10, 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("layouts"), []

    def add(name, steps, ranks, overrides):
        place = [f"run.dir={folder / name}", f"train.steps={steps}"]
        runs.append((ranks, [*COMMON, *overrides, *place]))

    for model, layouts in LAYOUTS.items():
        add(model, END, 1, [*MODELS[model], f"train.micro_batch={17 if model == 'deep' else 8}"])
        names = list(layouts)
        for name, following in zip(names, names[1:] + names[:1], strict=True):
            for steps, (ranks, layout) in ((SWITCH, layouts[name]), (END, layouts[following])):
                add(f"{model}-{name}", steps, ranks, MODELS[model] + layout)
    for name, layout in BF16.items():
        for run, steps in (("straight", 4), ("resumed", 2), ("resumed", 4)):
            add(f"{run}-{name}", steps, 4, [*layout, "train.precision=bf16"])
    for steps, precision in ((2, "fp32"), (4, "bf16")):
        overrides = [*BF16["uneven-bf16-gradients"], f"train.gradient_precision={precision}"]
        add("switched", steps, 4, [*overrides, "train.precision=bf16"])
    add("profiled", 2, 2, ["profile={steps: [2], ranks: [1]}"])
    for name, (ranks, layout) in STEERED.items():
        (folder / name).mkdir()
        # Five micro-batches pass the virtual stages in other groups than eight do.
        values = {"train.global_batch": 5, "optimizer.clip": 0.1, "numerics.norms_every_steps": 2}
        requests.leave(RunDirectory(folder / name), requests.Change(values, 2))
        add(name, 3, ranks, [*layout, MICRO_1, "model.tied_embeddings=true"])
    train_in_turn(runs, folder)
    return folder


def events(run, kind):
    return [each for each in read_events(RunDirectory(run).journal) if isinstance(each, kind)]


def curve(run, field="loss"):
    return [getattr(step, field) for step in events(run, ev.Step)]


@pytest.mark.parametrize(("model", "name"), CASES)
def test_a_layout_and_its_resume_in_another_match_one_rank(folder, model, name):
    run, alone = folder / f"{model}-{name}", folder / model
    restores = [(each.source, each.step) for each in events(run, ev.Restored)]
    assert restores == [("start", 0), ("disk", SWITCH)]
    assert curve(run) == pytest.approx(curve(alone), abs=1e-4)
    # Adam hides a gradient that is wrong by a constant factor. Its norm does not.
    assert curve(run, "grad_norm") == pytest.approx(curve(alone, "grad_norm"), rel=1e-4)
    found, expected = events(run, ev.Evaluated), events(alone, ev.Evaluated)
    assert [each.step for each in found] == [7, SWITCH, END]
    for ours, theirs in zip(found[::2], expected, strict=True):
        assert ours.losses and ours.losses == pytest.approx(theirs.losses, abs=1e-4)


def test_a_change_of_batch_and_clipping_and_the_norms_match_one_rank(folder):
    alone, split = (folder / name for name in STEERED)
    assert curve(split, "tokens") == [None, 5 * 32, 5 * 32]
    assert curve(split) == pytest.approx(curve(alone), abs=1e-4)
    (ours,), (theirs,) = events(split, ev.Norms), events(alone, ev.Norms)
    assert ours.weights == pytest.approx(theirs.weights, rel=1e-4)
    assert ours.gradients == pytest.approx(theirs.gradients, rel=1e-3)
    # The norms are scaled back by the new clipping, so this holds only if that was applied.
    whole = math.hypot(*ours.gradients.values())
    assert whole == pytest.approx(curve(split, "grad_norm")[1], rel=1e-4)


@pytest.mark.parametrize("name", BF16)
def test_bf16_resumes_bit_for_bit(folder, name):
    straight, resumed = folder / f"straight-{name}", folder / f"resumed-{name}"
    assert [each.step for each in events(resumed, ev.Restored)] == [0, 2]
    assert curve(resumed) == curve(straight)
    ours, theirs = (RunDirectory(run).checkpoints.open(4) for run in (resumed, straight))
    for rank in range(4):
        for part in ADAM_PARTS:
            assert (ours.snapshot(rank).part(part) == theirs.snapshot(rank).part(part)).all()


def test_bf16_gradients_stay_close_to_fp32_ones_and_may_begin_at_a_resume(folder):
    rounded, switched = folder / "straight-uneven-bf16-gradients", folder / "switched"
    assert [each.step for each in events(switched, ev.Restored)] == [0, 2]
    assert curve(rounded) == pytest.approx(curve(switched), abs=0.02)
    assert curve(rounded, "grad_norm") == pytest.approx(curve(switched, "grad_norm"), rel=0.02)
    # The first step differs in nothing but its sums.
    assert curve(rounded)[0] == curve(switched)[0]
    assert curve(rounded, "grad_norm")[0] != curve(switched, "grad_norm")[0]
    (norms,) = events(rounded, ev.Norms)
    whole = math.hypot(*norms.gradients.values())
    assert whole == pytest.approx(curve(rounded, "grad_norm")[2], rel=1e-4)


def test_only_the_chosen_step_and_rank_are_traced(folder):
    (trace,) = RunDirectory(folder / "profiled").profiles.iterdir()
    assert trace.name == "step-2-rank-1.json.gz"
    names = {
        each["name"] for each in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    }
    assert "aten::mm" in names
