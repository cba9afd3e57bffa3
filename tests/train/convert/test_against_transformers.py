"""Weights go in and out through real Megatron ranks, and give the logits that transformers does."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from outlast.run.directory import RunDirectory
from outlast.run.journal.events import Step
from outlast.run.journal.reading import read_events
from outlast.run.pretrained.hf_config import SHAPE
from outlast.run.saving.locating import open_checkpoint
from outlast.train.convert import bands, hugging_face
from outlast.train.convert.export import new_folder, write_model
from support import specs
from support.in_turn import train_in_turn
from support.pretrained import (
    BEGIN,
    END,
    prepare,
    prepare_as_released,
    stopped_at_step_1,
    write_tokenizer,
)
from support.runs import Run
from support.shards import data_settings, documents

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = list(b"Four score and seven years ago our fathers brought forth on this")
TINY = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
# None of these is Megatron's default, and each of the three frequency bands has members.
SCALED = {
    "rope_type": "llama3",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "low_freq_factor": 0.5,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 32,
}
# Its heads are not hidden_size over their number, and its epsilon is large enough to matter.
QWEN3 = {"model_type": "qwen3", "head_dim": 12, "tie_word_embeddings": True, "rms_norm_eps": 0.01}
BIASED = {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "head_dim": 12}
SOURCES = {
    "untied": (TINY | {"rope_parameters": SCALED}, "float16", "100KB"),
    "tied": (TINY | {"tie_word_embeddings": True}, "bfloat16", "1GB"),
    "qwen3": (TINY | QWEN3, "float32", "1GB"),
    "qwen2": (TINY | {"model_type": "qwen2"}, "bfloat16", "1GB"),
    "biased": (TINY | BIASED, "float32", "1GB"),
}
OWN_SPECS = {"qwen2": [f"model.family={specs.QWEN2}"], "biased": [specs.family("Biased")]}
# With its special tokens, each is exactly one sample, and so all that its run trains on.
DOCUMENTS = {
    "with-bos": (prepare, bytes(TOKENS[:-1]).decode()),
    "released": (prepare_as_released, bytes(TOKENS).decode()),
}


@pytest.fixture(scope="module")
def runs(transformers, tmp_path_factory):
    """For each source, a folder of what in_layout.py recorded. The sources are then moved."""
    root, commands = tmp_path_factory.mktemp("runs"), []
    tokenizer = write_tokenizer(root / "tokenizer")
    one_sample = prepare(root / "sample", [DOCUMENTS["with-bos"][1]], tokenizer)
    own = OWN_SPECS | {
        "qwen3": [f"data.paths={one_sample}", f"data.tokenizer={tokenizer}", "optimizer.eps=1e-5"],
        # A copy of the example, which is gone by the time of the export.
        "qwen2": [f"model.family={shutil.copy(specs.QWEN2.rpartition(':')[0], root)}:Qwen2"],
    }
    for kind, recipe in SOURCES.items():
        transformers("create", root / kind / "source", *recipe)
        places = [f"run.dir={root / kind / 'run'}", f"model.init_from={root / kind / 'source'}"]
        layout = ["parallel.tensor=2", "parallel.pipeline=2", *own.get(kind, [])]
        commands.append((4, [*places, *layout, "train.steps=3", "optimizer.warmup_steps=0"]))
    for kind, (make, text) in DOCUMENTS.items():
        data = [f"data.paths={make(root / kind, [text], tokenizer)}", f"data.tokenizer={tokenizer}"]
        steps = ["train.steps=4", "checkpoint.every_steps=3", "optimizer.warmup_steps=0"]
        commands.append((1, [f"run.dir={root / kind / 'run'}", *data, *steps]))
    train_in_turn(commands, root, [Path(__file__).with_name("in_layout.py"), json.dumps(TOKENS)])
    for kind in SOURCES:
        shutil.move(root / kind / "source", root / kind / "moved")
    (root / "qwen2.py").unlink()
    return root


@pytest.fixture
def theirs(transformers, tmp_path):
    def logits(source, tokens=TOKENS):
        transformers("logits", source, tokens, tmp_path / "theirs.npy")
        return np.load(tmp_path / "theirs.npy")

    return logits


@pytest.fixture
def ours(megatron, tmp_path):
    def logits(source, *overrides, tokens=TOKENS, loader="outlast"):
        overrides = [f"model.init_from={source}", f"run.dir={tmp_path / 'run'}", *overrides]
        megatron("logits", overrides, tokens, tmp_path / "ours.npy", loader)
        return np.load(tmp_path / "ours.npy")

    return logits


def assert_same(left, right):
    difference = np.abs(left - right).max()
    print(f"largest logit difference: {difference:.1e}")
    assert left.shape == right.shape and difference < 1e-3


def export_in_pieces(run, folder, form, monkeypatch):
    """Cut as finely as a large model would be."""
    monkeypatch.setattr(bands, "BAND_ELEMENTS", 64 * 50)
    monkeypatch.setattr(hugging_face, "SHARD_BYTES", 200_000)
    run = RunDirectory.existing(run)
    folder.mkdir()
    with open_checkpoint(run.root, None, pytest.fail) as opened:
        write_model(opened.settings, opened.weights, opened.step, folder, form)
    return folder


def outlast(*arguments):
    command = [Path(sys.executable).with_name("outlast"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_smollm2_imported(transformers, theirs, ours):
    tokens = transformers("tokenize", SMOLLM, bytes(TOKENS).decode() * 4)["tokens"]
    assert_same(ours(SMOLLM, tokens=tokens), theirs(SMOLLM, tokens))


@pytest.mark.parametrize("kind", SOURCES)
def test_imported_into_one_rank_and_into_tp2_pp2(runs, kind, theirs, ours):
    expected = theirs(runs / kind / "moved")
    assert_same(ours(runs / kind / "moved", *OWN_SPECS.get(kind, [])), expected)
    assert_same(np.load(runs / kind / "before.npy"), expected)


@pytest.mark.parametrize("kind", SOURCES)
def test_trained_in_tp2_pp2_and_exported(runs, kind, theirs, ours, tmp_path, monkeypatch):
    folder = export_in_pieces(runs / kind / "run", tmp_path / "hf", "hf", monkeypatch)
    trained = np.load(runs / kind / "after.npy")
    assert np.abs(trained - np.load(runs / kind / "before.npy")).max() > 0.5
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_same(theirs(folder), trained)
    assert_same(ours(folder, *OWN_SPECS.get(kind, [])), trained)


def test_qwen3_trains_in_tp2_pp2_as_in_transformers(runs, transformers, theirs, tmp_path):
    run = RunDirectory.existing(runs / "qwen3" / "run")
    steps = [each for each in read_events(run.journal) if isinstance(each, Step)]
    optimizer = run.read_settings().optimizer
    options = optimizer.model_dump(include={"eps", "weight_decay", "clip"})
    options["betas"] = optimizer.beta1, optimizer.beta2
    sample, rates = [BEGIN, *TOKENS[:-1], END], [step.lr for step in steps]
    expected = transformers(
        "train", runs / "qwen3" / "moved", sample, rates, options, tmp_path / "hf"
    )
    assert len(steps) == 3
    np.testing.assert_allclose([[step.loss, step.grad_norm] for step in steps], expected, rtol=1e-4)
    assert_same(theirs(tmp_path / "hf"), np.load(runs / "qwen3" / "after.npy"))


@pytest.mark.parametrize("kind", SOURCES)
def test_megatrons_loader_reads_the_export(runs, kind, ours, tmp_path, monkeypatch):
    folder = export_in_pieces(runs / kind / "run", tmp_path / "dist", "megatron", monkeypatch)
    spec = OWN_SPECS.get(kind, [])
    assert_same(ours(folder, *spec, loader="megatron"), np.load(runs / kind / "after.npy"))
    assert_same(ours(folder, *spec), np.load(runs / kind / "after.npy"))


def shape_of(run):
    model = RunDirectory.existing(run).read_settings().model
    return f"model={model.model_dump_json(include=set(SHAPE))}"


@pytest.mark.parametrize("kind", SOURCES)
@pytest.mark.parametrize("saved", ["saved", "saved/iter_0000003", "saved-by-layer"])
def test_imports_what_megatrons_saver_wrote(runs, kind, saved, ours):
    logits = ours(runs / kind / saved, shape_of(runs / kind / "run"))
    assert_same(logits, np.load(runs / kind / "after.npy"))


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("model.rope_theta=5", "rotary_base=1000.0: set model.rope_theta"),
        ("model.layers=2", "linear_qkv.weight is [4, 128, 64], not [2, 128, 64]"),
        ("model.tied_embeddings=true", "unexpected: output_layer.weight"),
        ("model.qk_norm=true", "missing: decoder.layers.self_attention.q_layernorm.weight"),
    ],
)
def test_settings_must_fit_megatrons_checkpoint(runs, megatron, mistake, named):
    folder = runs / "untied"
    overrides = [f"model.init_from={folder / 'saved'}", shape_of(folder / "run"), mistake]
    assert named in megatron("refusal", overrides)


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ("WithoutItsOption", "q_layernorm.weight, which Megatron does not build"),
        ("WithoutItsWeights", "q_layernorm.weight, which the spec does not list"),
        ("Misshapen", "k_layernorm.weight as [16] on each rank, but the spec's"),
        ("Scaled", "softmax_scale=0.5, but that is not supported with torch's kernels"),
        ("Deeper", "num_layers=4, but the run's settings decide that"),
        ("MisspeltOption", "TransformerConfig has no such field"),
    ],
)
def test_a_spec_that_megatron_would_not_build_is_refused(megatron, spec, named):
    assert named in megatron("refusal_to_build", [specs.family(spec)])


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_the_exports_loss_with_no_flag_is_the_trainers(runs, kind, transformers, tmp_path):
    run = Run(runs / kind / "run")
    with open_checkpoint(run.path, 3) as opened:
        write_model(opened.settings, opened.weights, opened.step, tmp_path)
    theirs, ours = transformers("loss", tmp_path, DOCUMENTS[kind][1]), run.losses()[3]
    print(f"loss difference: {abs(theirs - ours):.1e}")
    assert theirs == pytest.approx(ours, abs=1e-5)


@pytest.mark.parametrize("family", ["llama", "qwen3", specs.QWEN2], ids=lambda name: name[-5:])
@pytest.mark.parametrize("name", [SMOLLM, "openai-community/gpt2", "FacebookAI/roberta-base"])
def test_the_exports_tokenizer_gives_the_tokens_of_prepare(name, family, transformers, tmp_path):
    text = "a  12345 x\n\n  1. é"
    web = prepare(tmp_path / "web", [text] * 20, name)
    overrides = [f"data.tokenizer={name}", "model={vocab: 50304, hidden: 8, layers: 1}"]
    run = stopped_at_step_1(data_settings(tmp_path, [web], *overrides, f"model.family={family}"))
    with (
        open_checkpoint(run.root, 1) as opened,
        new_folder(tmp_path / "hf") as folder,
    ):
        write_model(opened.settings, opened.weights, opened.step, folder)
    theirs, (*tokens, end) = transformers("tokenize", tmp_path / "hf", text), documents(web)[0]
    # RoBERTa's tokenizer also ends a text.
    assert theirs["tokens"] == tokens + [end] * ("roberta" in name) and theirs["end"] == end
    assert transformers("tokenize", tmp_path / "hf", text, True) == theirs


def test_export_and_sample_commands_agree_with_transformers(runs, transformers, tmp_path):
    run, folder = runs / "tied" / "run", tmp_path / "new" / "hf"
    assert outlast("export", run, "--output", folder) == f"Exported step 3 to {folder}\n"

    text = " é 中\t\x00 , n't\r\n🙂 " + "".join(map(chr, range(256)))
    expected = {"tokens": list(text.encode()), "text": text, "end": 256}
    assert transformers("tokenize", folder, text) == expected

    greedy = transformers("generate", folder, "Four score", 12)
    shown = "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in greedy)
    assert len(greedy) > len("Four score") + 6
    assert outlast("sample", run, "Four score", "--tokens=12", "--temperature=0") == shown + "\n"
