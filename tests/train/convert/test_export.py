"""Which checkpoint is exported, and what is left on disk when an export fails."""

import json

import pytest
import torch
from safetensors.torch import load_file

from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.model.weights import EMBEDDING
from outlast.run.pretrained.resolving import resolve_settings
from outlast.run.saving.locating import verified_checkpoint
from outlast.train.convert.export import new_folder, write_model
from support.pretrained import commit_checkpoint


@pytest.fixture
def run(tmp_path):
    """In each checkpoint, every weight equals the step."""
    run = RunDirectory(tmp_path / "run")
    for step in (1, 2, 131_072):
        commit_checkpoint(run, resolve_settings("toy").model, step)
    return run


def export(run, output, *overrides, step=None, form="hf", dtype=None, warn=pytest.fail):
    settings = resolve_settings("toy", [f"run.dir={run.root}", *overrides])
    with new_folder(output) as folder, verified_checkpoint(run.root, step, warn) as weights:
        write_model(settings, weights, weights.checkpoint.manifest.step, folder, form, dtype)


@pytest.mark.parametrize(
    ("precision", "asked", "stored"),
    [("fp32", None, "float32"), ("fp8", None, "bfloat16"), ("bf16", "fp16", "float16")],
)
def test_the_dtype_follows_the_run_unless_asked(run, tmp_path, precision, asked, stored):
    output = tmp_path / "out"
    export(run, output, f"train.precision={precision}", step=2, dtype=asked)
    assert json.loads((output / "config.json").read_text())["torch_dtype"] == stored
    for tensor in load_file(output / "model.safetensors").values():
        assert tensor.dtype == getattr(torch, stored) and (tensor == 2).all()
    assert resolve_settings("toy", [f"model.init_from={output}"]).data.tokenizer == "bytes"


def test_a_damaged_checkpoint_is_passed_over_aloud_or_refused(run, tmp_path):
    (shard,) = run.checkpoints.path(131_072).glob("*.safetensors")
    with shard.open("r+b") as file:
        file.seek(100_000)
        file.write(b"\xff")
    with pytest.raises(UserError, match=r"step 131072 is damaged: .* fails its checksum"):
        export(run, tmp_path / "out", step=131_072)
    with pytest.raises(UserError, match=r"no checkpoint of step 3\. It has 1, 2, 131072"):
        export(run, tmp_path / "out", step=3)
    warnings = []
    export(run, tmp_path / "out", warn=warnings.append)
    assert (load_file(tmp_path / "out" / "model.safetensors")[EMBEDDING] == 2).all()
    assert len(warnings) == 1 and "131072" in warnings[0]
    assert run.checkpoints.steps() == [1, 2, 131_072]


@pytest.mark.parametrize("form", ["hf", "megatron"])
def test_a_failed_export_leaves_nothing(run, tmp_path, form):
    with pytest.raises(UserError, match="too large for fp16"):
        export(run, tmp_path / "out", form=form, dtype="fp16")
    assert list(tmp_path.iterdir()) == [run.root]


def test_nothing_is_overwritten(run, tmp_path):
    output = tmp_path / "out"
    output.mkdir()
    with pytest.raises(UserError, match="not empty"), new_folder(output) as folder:
        (folder / "theirs").write_text("ours")
        (output / "theirs").write_text("kept")
    for taken in (output, output / "theirs"):
        with pytest.raises(UserError, match="already exists"):
            export(run, taken)
    assert (output / "theirs").read_text() == "kept"
    (output / "theirs").unlink()
    export(run, output)
    assert (output / "config.json").exists()
