import re

import pytest

from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.settings import load_settings
from outlast.run.settings.kernels import check_kernels
from support.emulator import run_emulated
from support.stored_settings import dump_settings

MASKED = ["train.mask_documents=true", "train.precision=bf16"]


@pytest.mark.parametrize(
    "arguments",
    [
        "llama3-30b train.mask_documents=true parallel.context=2 train.micro_batch=2",
        "llama3-30b train.mask_documents=true train.deterministic=true",
        "llama3-30b train.precision=fp32 parallel.context=2",
        "llama3-30b model.hidden=4800",
        "llama3-30b model.heads=16",
        "llama3-30b cluster.ranks_per_node=2",
        "llama3-30b model.kv_heads=6 parallel.tensor=3 cluster.ranks_per_node=6 train.seq_len=6144",
        "llama3-30b-fp8 model.ffn=21500 train.seq_len=8200",
        "llama3-30b-fp8 model.heads=8 model.hidden=192 parallel.tensor=8",
        "toy model.hidden=24",
    ],
)
def test_a_refusal_comes_with_values_that_work(arguments):
    recipe, *overrides = arguments.split()
    with pytest.raises(UserError) as raised:
        check_kernels(load_settings(recipe, overrides))
    suggestions = re.findall(r"Try (\S+)\.$", str(raised.value), re.MULTILINE)
    check_kernels(load_settings(recipe, overrides + suggestions))


def test_auto_is_held_to_transformer_engines_rules_only_where_the_ranks_will_have_it():
    check_kernels(load_settings("toy", MASKED))
    in_image = [*MASKED, "slurm.image=lab/outlast:1"]
    with pytest.raises(UserError, match=r"train\.micro_batch=4: must be 1"):
        check_kernels(load_settings("toy", in_image))
    for without in ("train.device=cpu", "train.kernels=torch", "train.precision=fp32"):
        check_kernels(load_settings("toy", [*in_image, without]))


def test_a_stored_run_opens_even_if_its_last_settings_could_not_train(tmp_path):
    settings = load_settings("toy", [*MASKED, "train.kernels=transformer_engine"])
    (run := RunDirectory(tmp_path)).settings.write_text(dump_settings(settings))
    assert run.read_settings() == settings


@pytest.mark.slow
def test_run_on_a_gpu_refuses_before_it_starts_anything(tmp_path):
    arguments = ["toy", f"run.dir={tmp_path / 'run'}", "model.hidden=24"]
    assert "Try model.hidden=32" in run_emulated("outlast", "run", *arguments, status=2).stderr
    assert list(tmp_path.iterdir()) == []
