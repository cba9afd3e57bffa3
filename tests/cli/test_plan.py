import json
import subprocess
import sys

import pytest

from support.in_process import outlast

# A process that fails if it imports torch or opens a connection.
PLAN = """
import socket, sys
sys.modules["torch"] = socket.socket.connect = None
from outlast.cli.main import main
main()
"""


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield lambda *arguments, status=0: outlast("plan", *arguments, status=status)
    assert not list(tmp_path.iterdir()), "a plan leaves nothing behind"


@pytest.mark.parametrize(
    ("recipe", "options", "parameters", "tokens"),
    [
        ("llama3-30b", [], 30_643_279_872, 2e12),
        ("llama3-30b-16-nodes", [], 30_643_279_872, 2e12),
        ("llama3-30b-fp8", [], 30_643_279_872, 2e12),
        ("llama3-8b", [], 8_030_261_248, 160e9),
        ("llama3-1b", [], 1_073_809_408, 21e9),
        ("llama3-150m", ["--gpu-memory", "7"], 151_023_360, 3.15e9),
    ],
)
def test_each_recipe_fits_its_card_with_no_data(plan, recipe, options, parameters, tokens):
    made = json.loads(plan(recipe, "--json", *options).stdout)
    assert made["parameters"] == parameters
    assert made["tokens"] == pytest.approx(tokens, rel=0.01)
    assert made["flops_per_token"] > 5 * parameters
    assert made["fits"] is True
    assert 0 < made["peak_memory_bytes"] < made["gpu"]["memory_bytes"]
    assert "outlast prepare" in made["sources_unknown"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["toy", "llama3-30b"])
def test_a_plan_needs_neither_torch_nor_the_network(tmp_path, recipe):
    subprocess.run([sys.executable, "-c", PLAN, "plan", recipe], cwd=tmp_path, check=True)


def test_the_text_labels_its_estimates(plan):
    text = plan("llama3-30b", "--price", "3").stdout
    for words in [
        "Memory per GPU (estimated)",
        "Time and cost (estimated",
        "pipeline bubble 2.4%",
        "at $3.00 each",
        "warm standby",
        "Epochs are unknown",
    ]:
        assert words in text


def test_epochs_come_from_the_data(plan):
    (source,) = json.loads(plan("toy", "train.steps=1000", "--json").stdout)["sources"]
    assert source["epochs"] == pytest.approx(1000 * 16 * 64 / source["tokens"])
    assert f"{source['epochs']:.2f}" in plan("toy", "train.steps=1000").stdout


def test_a_model_that_cannot_fit_is_said_not_to(plan):
    too_few = ["llama3-30b", "cluster.nodes=1", "cluster.min_nodes=1", "--gpu", "a100-40gb"]
    text = plan(*too_few).stdout
    assert "DOES NOT FIT" in text and "No layout fits" in text
    assert json.loads(plan(*too_few, "--json").stdout)["fits"] is False


def test_a_name_cannot_steer_the_terminal(plan):
    text = plan("toy", r'data.paths=[{path: sample, name: "a\e[2Jb"}]').stdout
    assert r"a\x1b[2Jb" in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--gpu", "h1000"], "the known cards are h100"),
        (["--price", "nan"], "dollars per GPU-hour"),
        (["--gpu-memory", "0"], "GiB above 0"),
        (["parallel.tensor=3"], "must divide"),
        (["train.mask_documents=true", "train.micro_batch=2"], "Try train.micro_batch=1"),
        (["data.tokenizer=bytes", "model.vocab=256"], "must hold the 257 tokens"),
        (["train.precision=fp8", "--gpu", "a100"], "has no fp8"),
    ],
)
def test_bad_input_is_explained(plan, arguments, words):
    done = plan("llama3-30b", "--json", *arguments, status=2)
    assert done.stdout == ""
    assert words in done.stderr
