"""`model.init_from` as settings load, and the checks before any rank starts."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from outlast.run.errors import UserError
from outlast.run.model.weights import EMBEDDING, FINAL_NORM, OUTPUT, Region
from outlast.run.pretrained.fetching import fetch_weights
from outlast.run.pretrained.hf_config import SHAPE, read_shape
from outlast.run.pretrained.resolving import resolve_settings
from outlast.run.pretrained.tensors import stored_shapes
from outlast.train.convert.sources import open_weights
from support.stored_settings import dump_settings

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "vocab_size": 300,
    "tie_word_embeddings": True,
}
SCALING = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "source").mkdir()
    configure(tmp_path / "source")
    store(tmp_path / "source")
    return tmp_path / "source"


def configure(source, **changes):
    (source / "config.json").write_text(json.dumps(CONFIG | changes))


def store(source, changes=None):
    shapes = stored_shapes(read_shape(source / "config.json"))
    tensors = {name: np.ones(shape, np.float32) for name, shape in shapes.items()} | (changes or {})
    save_file({k: v for k, v in tensors.items() if v is not None}, source / "model.safetensors")


def load(*overrides):
    return resolve_settings("toy", ["model.init_from=source", *overrides])


def test_the_sources_shape_replaces_the_recipes(source):
    model = load("model.init_std=0.5").model
    assert (model.layers, model.hidden, model.ffn, model.vocab) == (2, 16, 24, 300)
    assert (model.kv_heads, model.rope_theta, model.norm_eps) == (2, 10_000, 1e-6)
    assert (model.init_from, model.init_std) == (str(source), 0.5)


def test_both_forms_of_rope_mean_the_same(source):
    configure(source, rope_theta=5e5, rope_scaling=SCALING)
    old = load().model
    configure(source, rope_parameters=SCALING | {"rope_theta": 5e5})
    assert load().model == old == load("model.rope_scaling.factor=32").model
    assert (old.rope_theta, old.rope_scaling.original_seq_len) == (5e5, 128)
    with pytest.raises(UserError, match=r"model\.rope_scaling=null"):
        load("model.rope_scaling=null")


def test_a_stated_value_must_agree(tmp_path):
    assert load("model.layers=2").model.layers == 2
    refusal = r"model\.layers=4: model\.init_from=\S+ has 2"
    with pytest.raises(UserError, match=refusal):
        resolve_settings("toy", ["model.layers=4", "model.init_from=source"])
    (tmp_path / "a.yaml").write_text("extends: toy\nmodel: {init_from: source, layers: 4}")
    with pytest.raises(UserError, match=refusal):
        resolve_settings("a.yaml")
    assert resolve_settings("a.yaml", ["model.layers=2"]).model.hidden == 16
    with pytest.raises(UserError, match=r"model\.layers=many"):
        load("model.layers=many")


def test_a_whole_stated_shape_is_checked_before_the_ranks_start(tmp_path):
    (tmp_path / "all.yaml").write_text(dump_settings(load()))
    with pytest.raises(UserError, match=r"model\.rope_theta=7"):
        fetch_weights(resolve_settings("all.yaml", ["model.rope_theta=7"]))


def test_a_run_outlives_its_source(source, tmp_path):
    (source / "tokenizer.json").write_text("{}")
    settings, run = load(), tmp_path / "runs" / "toy"
    assert settings.data.tokenizer == str(source)
    assert load("data.tokenizer=bytes").data.tokenizer == "bytes"
    fetch_weights(settings)
    (run / "settings.yaml").write_text(dump_settings(settings))
    shutil.rmtree(source)
    for again in (resolve_settings(str(run / "settings.yaml")), load()):
        assert again.model == settings.model
        assert again.data.tokenizer == str(run / "tokenizer")
    assert (run / "tokenizer" / "tokenizer.json").read_text() == "{}"
    with pytest.raises(UserError, match="no such folder"):
        fetch_weights(again)
    (run / "checkpoints" / "step-000000001").mkdir(parents=True)
    fetch_weights(again)


@pytest.mark.parametrize(
    "files", [["tokenizer.model"], ["vocab.json", "merges.txt"], ["tokenizer_config.json"]]
)
def test_a_tokenizer_that_cannot_be_read_is_not_replaced_by_bytes(source, files):
    shape = load().model.model_dump_json(include=set(SHAPE))
    for name in files:
        (source / name).write_text("{}")
    for overrides in ([], [f"model={shape}"]):
        with pytest.raises(UserError, match=rf"{files[0]}.*Set data\.tokenizer"):
            load(*overrides)
    assert load("data.tokenizer=bytes").data.tokenizer == "bytes"


def test_bytes_is_assumed_only_for_a_model_of_its_size(source, tmp_path):
    assert load().data.tokenizer == "bytes"
    configure(source, vocab_size=32_000)
    with pytest.raises(UserError, match="no tokenizer, and its 32,000 tokens"):
        load()
    run = tmp_path / "runs" / "toy"
    (run / "checkpoints" / "step-000000001").mkdir(parents=True)
    (run / "settings.yaml").write_text(dump_settings(load("data.tokenizer=bytes")))
    assert load().data.tokenizer == "bytes"  # a run that has trained resumes as it began


def test_the_sources_tokenizer_replaces_the_recipes(source):
    (source / "tokenizer.json").write_text("{}")
    assert resolve_settings("llama3-1b", ["model.init_from=source"]).data.tokenizer == str(source)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "qwen2"}, 'model_type="qwen2"'),
        ({"model_type": None}, "model_type=null"),
        ({"architectures": ["LlamaForTokenClassification"]}, "architectures"),
        ({"attention_bias": True}, "attention_bias=true"),
        ({"mlp_bias": True}, "mlp_bias=true"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 'rope_type="linear"'),
        ({"rope_parameters": {"rope_type": "yarn"}}, 'rope_type="yarn"'),
        ({"rope_parameters": {"rope_type": "llama3"}}, "lacks factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"model_type": "qwen3_moe", "num_experts": 8}, "not supported.* mixture of experts"),
        ({"model_type": "qwen3", "use_sliding_window": True}, "use_sliding_window=true is not sup"),
        (
            {"model_type": "qwen3", "layer_types": ["sliding_attention"]},
            "sliding_attention. is not",
        ),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias=true"),
        ({"head_dim": 7}, "head_dim=7"),
        ({"head_dim": 0}, "head_dim=0"),
        ({"hidden_size": 18}, "head_dim=9"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"vocab_size": -1}, "vocab_size=-1"),
        ({"quantization_config": {}}, "quantization_config"),
    ],
)
def test_other_models_are_refused_by_name(source, changes, named):
    configure(source, **changes)
    with pytest.raises(UserError, match=named):
        load()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({FINAL_NORM: None}, f"missing: {FINAL_NORM}"),
        ({"model.norm.bias": np.ones(16, np.float32)}, "unexpected: model.norm.bias"),
        ({FINAL_NORM: np.ones(17, np.float32)}, r"norm.weight is \[17\], not \[16\]"),
        ({FINAL_NORM: np.ones(16, np.int8)}, "norm.weight is I8"),
    ],
)
def test_other_tensors_are_refused_by_name(source, changes, named):
    store(source, changes)
    with pytest.raises(UserError, match=named):
        fetch_weights(load())


def test_broken_files_are_named(source):
    weights = source / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(UserError, match=r"cannot read \S+model.safetensors"):
        fetch_weights(load())
    weights.unlink()
    with pytest.raises(UserError, match=r"neither model\.safetensors"):
        fetch_weights(load())
    (source / "config.json").write_text("{")
    with pytest.raises(UserError, match=r"config\.json is not JSON"):
        load()


def test_a_stored_copy_of_tied_weights_must_be_one(source):
    region = Region(EMBEDDING, 3, 2, 4, 5)
    store(source, {OUTPUT: np.ones((300, 16), np.float32)})
    assert open_weights(load()).read(region).shape == (4, 5)
    store(source, {OUTPUT: np.zeros((300, 16), np.float32)})
    with pytest.raises(UserError, match="differs from"):
        open_weights(load()).read(region)


def test_loading_and_fetching_need_no_torch():
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "from outlast.run.pretrained.fetching import fetch_weights\n"
        "from outlast.run.pretrained.resolving import resolve_settings\n"
        "fetch_weights(resolve_settings('toy', ['model.init_from=source']))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
