"""Model specs as settings load, with no ranks. test_against_transformers.py trains them."""

import hashlib
import json
import shutil

import pytest

from outlast.run.errors import UserError
from outlast.run.families import Qwen3
from outlast.run.model.arithmetic import flops_per_token, parameters
from outlast.run.model.weights import Region, weight_shapes
from outlast.run.pretrained.copies import load_stored_settings
from outlast.run.pretrained.hf_config import hf_config
from outlast.run.pretrained.resolving import resolve_settings
from outlast.run.settings import load_settings, store_settings
from outlast.train.model.initial import SeededWeights
from support import specs
from support.pretrained import stopped_at_step_1, write_source
from support.runs import outlast
from support.scripted_run import ScriptedRun

# The shapes of Qwen3-0.6B and Qwen2.5-0.5B.
QWEN3 = "{layers: 28, hidden: 1024, ffn: 3072, heads: 16, kv_heads: 8, head_dim: 128}"
QWEN2 = "{layers: 24, hidden: 896, ffn: 4864, heads: 14, kv_heads: 2}"
QWEN_VOCAB = "model={vocab: 151936, tied_embeddings: true}"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def model_of(*overrides):
    return resolve_settings("toy", overrides).model


def refusal(*overrides):
    with pytest.raises(UserError) as error:
        model_of(*overrides)
    return str(error.value)


def initial(model):
    weights = SeededWeights(model, 1)
    return {name: weights.read(Region(name, 0, 0, *s)) for name, s in weight_shapes(model).items()}


def test_a_llamas_initial_weights_and_their_order_are_those_of_version_1():
    digest = hashlib.sha256()
    for name, values in initial(model_of()).items():
        digest.update(name.encode() + values.tobytes())
    assert digest.hexdigest().startswith("80e1e0ce7f605e9d")


def test_qk_norm_adds_only_its_own_weights_to_a_llamas():
    llama, qwen3 = initial(model_of()), initial(model_of("model.qk_norm=true"))
    assert all((qwen3.pop(name) == values).all() for name, values in llama.items())
    assert [values.tolist() for values in qwen3.values()] == [[[1] * 16]] * 8


def test_a_bias_starts_at_zero():
    weights = initial(model_of(f"model.family={specs.QWEN2}"))
    assert weights["model.layers.3.self_attn.k_proj.bias"].tolist() == [[0] * 32]


def test_the_counts_are_those_of_the_published_models():
    qwen3 = model_of(f"model={QWEN3}", QWEN_VOCAB, "model.family=qwen3")
    qwen2 = model_of(f"model={QWEN2}", QWEN_VOCAB, f"model.family={specs.QWEN2}")
    assert (parameters(qwen3), parameters(qwen2)) == (596_049_920, 494_032_768)
    norms = 28 * (2 * 1024 + 2 * 128) + 1024
    assert flops_per_token(qwen3, 4096) == 6 * (596_049_920 - norms) + 6 * 28 * 2048 * 4096


@pytest.mark.parametrize(
    ("overrides", "architecture", "head_dim"),
    [
        ("model.qk_norm=true", "Qwen3ForCausalLM", 16),
        ("model.family=qwen3", "Qwen3ForCausalLM", 16),
        ("model.head_dim=24", "LlamaForCausalLM", 24),
        ("model.family=qwen3 model.qk_norm=false", "LlamaForCausalLM", 16),
        ("model.family=qwen3 model.head_dim=8 model.hidden=50", "Qwen3ForCausalLM", 8),
    ],
)
def test_each_setting_works_alone(overrides, architecture, head_dim):
    config = hf_config(model_of(*overrides.split()), 64, {})
    assert (config["architectures"], config["head_dim"]) == ([architecture], head_dim)


def test_a_source_sets_the_family_and_what_is_stated_must_agree(tmp_path):
    write_source(tmp_path / "qwen3", model_type="qwen3", num_key_value_heads=2)
    write_source(tmp_path / "llama")
    qwen3, llama = "model.init_from=qwen3", "model.init_from=llama"
    model = model_of(qwen3)
    assert (model.family, model.head_size) == ("qwen3", 128)  # Qwen3Config's default
    assert model_of(qwen3, "model.qk_norm=true", "model.head_dim=128") == model
    assert model_of(llama, "model.qk_norm=false", "model.head_dim=8") == model_of(llama)
    assert "has qwen3. Leave model.family out" in refusal(qwen3, "model.family=llama")
    assert "has false. Leave model.qk_norm out" in refusal(llama, "model.qk_norm=true")
    assert "has 8. Leave model.head_dim out" in refusal(llama, "model.head_dim=16")
    assert "model.family=a spec of qwen2" in refusal(llama, f"model.family={specs.QWEN2}")
    (tmp_path / "recipe.yaml").write_text("model: {family: qwen3, qk_norm: true, head_dim: 32}")
    assert resolve_settings("recipe.yaml", [llama]).model == model_of(llama)


def test_a_null_in_a_spec_is_stored_and_is_not_a_silence(tmp_path):
    """MistralConfig has a sliding window unless config.json says null."""
    config = write_source(tmp_path / "source") / "config.json"
    silent = json.loads(config.read_text()) | {"model_type": "mistral"}
    overrides = ["model.init_from=source", specs.family("Mistral")]
    config.write_text(json.dumps(silent))
    assert "sliding_window=4096 is not supported, only null" in refusal(*overrides)
    config.write_text(json.dumps(silent | {"sliding_window": None}))
    store_settings(tmp_path, resolve_settings("toy", overrides))
    stored = load_stored_settings(tmp_path / "settings.yaml").model
    assert hf_config(stored, 64, {})["sliding_window"] is None


def test_a_run_is_planned_reported_and_resumed_without_its_specs_file(tmp_path):
    file = tmp_path / "mine.py"
    shutil.copy(specs.QWEN2.rpartition(":")[0], file)
    settings = resolve_settings("toy", ["model.family=mine.py:Qwen2", "run.dir=run"])
    run = stopped_at_step_1(settings)
    file.unlink()
    assert run.read_settings() == settings == resolve_settings(str(run.settings))
    plan = json.loads(outlast("plan", run.settings, "--json").stdout)
    assert plan["parameters"] == parameters(model_of()) + 4 * (64 + 32 + 32)
    assert json.loads(outlast("report", run.root, "--json").stdout)["steps"] == 1
    with pytest.raises(UserError, match=r"model\.family\.layer_weights was"):
        ScriptedRun(load_settings(str(run.settings), [specs.family("Biased")])).launch()


def test_reading_stored_settings_runs_nobodys_code(tmp_path):
    (tmp_path / "mine.py").write_text("open('ran', 'w').close()")
    (tmp_path / "settings.yaml").write_text("model: {family: 'mine.py:Mine'}")
    with pytest.raises(UserError, match=r"model\.family"):
        load_stored_settings(tmp_path / "settings.yaml")
    assert not (tmp_path / "ran").exists()


def test_a_users_class_may_equal_a_built_in_one():
    assert model_of("model.family=outlast.run.families:Qwen3").spec == Qwen3()


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("layer_weight = ()", "layer_weight is not one of a spec's parts"),
        ("def forward(self): ...", "forward is not one of a spec's parts"),
        ("qk_norm = True", "qk_norm is not one of a spec's parts"),
        ("layer_weights = [Weight('a', 'b', ('width',))]", "layer_weights: Invalid enum value"),
        ("layer_weights = [Weight('a', 'b', ('ffn',), 'keys')]", "a: split should name one axis"),
        ("layer_weights = Llama.layer_weights * 2", "is listed twice"),
        ("layer_weights = []", "layer_weights: "),
        ("outer_weights = Llama.outer_weights[:2]", "lacks lm_head.weight"),
        ("megatron_options = {'activation_func': print}", "megatron_options: "),
        ("megatron_options = {'num_moe_experts': 8}", "mixtures of experts are not supported"),
        ("model_type = 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_mistake_in_a_spec_is_named(tmp_path, body, named):
    code = f"from outlast.run.families import *\nclass Mine(Llama):\n    {body}\n"
    (tmp_path / "mine.py").write_text(code)
    message = refusal("model.family=mine.py:Mine")
    assert message.startswith("model.family") and named in message


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("model.family=mixtral", "model.family=mixtral: is not supported. The families are llama"),
        ("model.family=mine.py", "should be `path/file.py:Class`"),
        ("model.family=mine.py:Mine", "cannot import"),
        ("model.family=pathlib:Path", "should be a subclass of ModelSpec"),
        (f"model.family={specs.QWEN2} model.qk_norm=true", "the spec in model.family decides"),
        ("model.head_dim=7", "must be even"),
        ("model.head_dim=8 model.hidden=50", "Try model.hidden=52"),
        ("model.experts=8", "Mixtures of experts are not supported"),
        ("model.moe.top_k=2", "Mixtures of experts are not supported"),
        ("parallel.expert=8", "Mixtures of experts are not supported"),
        ("optimizer.name=muon", "Other optimizers than AdamW are not supported"),
        ("model.sliding_window=4096", "Sliding-window attention is not supported"),
        ("model.rope_scaling.type=yarn", "Only Llama 3.1's scaling of RoPE is supported"),
        ("model.attention_bias=true", "model.family decides"),
        ("model.mtp_layers=1", "not supported"),
        ("model.lora_rank=8", "not supported"),
        ("parallel.fsdp=true", "not supported"),
    ],
)
def test_what_is_unsupported_is_called_that(overrides, named):
    message = refusal(*overrides.split())
    assert named in message and "Did you mean" not in message
