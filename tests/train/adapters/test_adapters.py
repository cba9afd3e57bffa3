"""The adapters, against the real releases of their trainers."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from support.disturbed import ScriptRun
from support.emulator import emulated
from support.runs import PATIENCE

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]
PROGRAMS = Path(__file__).with_name("programs")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.fixture
def environment(tmp_path):
    trainers = subprocess.check_output([ROOT / "scripts/trainers-env"], text=True).strip()
    return {
        "PYTHONPATH": f"{trainers}:{PROGRAMS}",
        "HF_HOME": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


def call(command, environment):
    options = {"capture_output": True, "text": True, "timeout": PATIENCE}
    result = subprocess.run(list(map(str, command)), env=os.environ | environment, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout


def assert_same(weights, expected):
    assert weights.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(weights[name], expected[name])] == []


def pauses(run):
    return {mark.name.removeprefix("paused-") for mark in run.cues.glob("paused-*")}


SET_UPS = [("huggingface", "ddp"), ("lightning", "ddp")]
if os.environ.get("OUTLAST_TEST_FSDP2"):
    SET_UPS += [("huggingface", "fsdp2"), ("lightning", "fsdp2")]


@pytest.mark.parametrize(("trainer", "layout"), SET_UPS)
def test_a_disturbed_run_ends_with_the_weights_of_the_trainers_own(
    trainer, layout, tmp_path, environment
):
    script, own, ours = PROGRAMS / f"with_{trainer}.py", tmp_path / "own", tmp_path / "ours"
    prefix = emulated() if (trainer, layout) == ("huggingface", "fsdp2") else []
    call([*prefix, *TORCHRUN, script, own, "stock", layout], environment)
    # Lightning reads its rank as it is imported, which a standby does before it has one.
    standby = f"recovery.standby={(trainer, layout) == ('lightning', 'ddp')}"
    options = {"environment": environment, "prefix": prefix}
    with ScriptRun(tmp_path / "run", [script, ours, layout], standby, **options) as run:
        run.disturb()
    assert_same(*(load_file(each / "weights.safetensors") for each in (ours, own)))
    assert len(run.losses()) == 12
    # Lightning writes a sharded checkpoint without the plug-in that would leave the mark.
    assert pauses(run) >= {"evaluation", "end", *(["save"] if layout == "ddp" else [])}
    if losses := json.loads((own / "losses.json").read_text()):
        assert json.loads((ours / "losses.json").read_text()) == losses
        assert run.losses() == pytest.approx(losses)


def write_titan_assets(folder):
    """A tokenizer, and so little text that each rank's first epoch ends in step 2."""
    words, draw = [str(number) for number in range(30)], random.Random(0)
    vocabulary = {word: index for index, word in enumerate(["<s>", "</s>", *words])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "0"}
    texts = [json.dumps({"text": " ".join(draw.choices(words, k=9))}) for _ in range(12)]
    (folder / "text").mkdir(parents=True)
    (folder / "text/train.jsonl").write_text("\n".join(texts))
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')


def titan_weights(folder):
    dcp_to_torch_save(folder / "checkpoint/step-12", folder / "whole.pt")
    state = torch.load(folder / "whole.pt", weights_only=False)
    return {name: value for name, value in state.items() if name.endswith("weight")}


def test_so_does_torchtitan_with_fsdp2_on_the_emulated_gpu(tmp_path, environment):
    write_titan_assets(tmp_path / "assets")
    environment["TITAN_ASSETS"] = str(tmp_path / "assets")
    own, ours = tmp_path / "own", tmp_path / "ours"
    options = ["--module=titan_configs", "--config=tiny", "--metrics.disable_color_printing"]
    stock = [*TORCHRUN, "-m", "torchtitan.train", *options, f"--dump_folder={own}"]
    output = call([*emulated(), *stock], environment)
    script = ["-m", "outlast.train.adapters.torchtitan", *options, f"--dump_folder={ours}"]
    with ScriptRun(tmp_path / "run", script, environment=environment, prefix=emulated()) as run:
        run.disturb()
    expected = titan_weights(own)
    assert len(expected) > 10
    assert_same(titan_weights(ours), expected)
    logged = dict(re.findall(r"- step: +(\d+) +loss: +([\d.]+)", output))
    assert run.losses() == pytest.approx(list(map(float, logged.values())), abs=1e-4)
    assert run.report()["tokens"] == 12 * 4 * 16
    assert pauses(run) == {"evaluation"}


@pytest.mark.parametrize("trainer", ["huggingface", "lightning"])
def test_it_resumes_exactly_from_every_step_or_refuses_at_the_start(trainer, tmp_path, environment):
    output = call([sys.executable, PROGRAMS / "every_step.py", trainer, tmp_path], environment)
    found = json.loads(output)
    for name, sweep in found["sweeps"].items():
        assert sweep["steps"] == list(range(1, max(len(sweep["steps"]), 3) + 1)), name
        assert sweep["differs"] == [], name
    assert len(found["sweeps"]["early stop"]["steps"]) in (6, 12)
    for cause, message in found["refusals"].items():
        assert cause in (message or "")
