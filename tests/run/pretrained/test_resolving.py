"""Which ways of loading settings may download, against a stand-in for the hub."""

import json
import shutil

import huggingface_hub
import msgspec
import pytest

from outlast.run.directory import RunDirectory
from outlast.run.pretrained.resolving import resolve_settings
from outlast.run.settings import load_settings
from support.in_process import in_process
from support.scripted_run import ScriptedRun, settings_for
from support.stored_settings import dump_settings

SOURCE = "model.init_from=lab/tiny"
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 3,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "vocab_size": 300,
}


@pytest.fixture
def downloads(tmp_path, monkeypatch):
    """The files that each call to the hub asked for. Nothing is ever found in its cache."""
    calls = []

    def download(name, allow_patterns, **options):
        calls.append(allow_patterns)
        (tmp_path / "hub").mkdir(exist_ok=True)
        (tmp_path / "hub/config.json").write_text(json.dumps(CONFIG))
        return str(tmp_path / "hub")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *arguments: None)
    return calls


def test_loading_settings_downloads_nothing(downloads):
    model = load_settings("toy", [SOURCE]).model
    assert (model.init_from, model.layers) == ("lab/tiny", load_settings("toy").model.layers)
    assert downloads == []


def test_resolving_downloads_the_shape_and_no_weights(downloads):
    assert resolve_settings("toy", [SOURCE]).model.layers == 3
    assert "config.json" in downloads[0]
    assert not [name for names in downloads for name in names if "safetensors" in name]


def test_a_plan_takes_its_shape_from_the_source(downloads):
    plan = json.loads(in_process("plan", "toy", SOURCE, "--json"))
    assert [stage["layers"] for stage in plan["stages"]] == [3]


def test_looking_at_a_run_downloads_nothing(downloads, tmp_path):
    run = RunDirectory(tmp_path / "run")
    settings = resolve_settings("toy", [SOURCE, f"run.dir={run.root}"])
    scripted = ScriptedRun(settings_for(run.root))
    first = scripted.journal.state.started
    scripted.write(msgspec.structs.replace(first, settings=settings.model_dump(mode="json")))
    scripted.launch().train(2).end("stopped")
    run.settings.write_text(dump_settings(settings))
    shutil.rmtree(tmp_path / "hub")
    downloads.clear()
    assert run.read_settings() == settings
    assert json.loads(in_process("status", run.root, "--json"))["step"] == 2
    assert json.loads(in_process("report", run.root, "--json"))["steps"] == 2
    assert downloads == []
