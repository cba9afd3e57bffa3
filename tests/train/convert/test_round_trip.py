"""An export keeps all that training did not change in the folder that the run began from."""

import shlex
import shutil
from pathlib import Path

import pytest

from outlast.run.directory import RunDirectory
from outlast.run.pretrained.hf_config import stop_tokens
from outlast.run.pretrained.resolving import resolve_settings
from support.in_process import outlast
from support.pretrained import (
    BEGIN,
    END,
    END_OF_TURN,
    PAD,
    prepare,
    read,
    stopped_at_step_1,
    write,
    write_source,
    write_tokenizer,
    write_weights,
)
from support.scripted_run import ScriptedRun
from support.shards import numbered

CASES = sorted(path.parent for path in Path(__file__).parent.glob("cases/*/expected.json"))
SCALING = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
GENERATION = {"eos_token_id": [END, END_OF_TURN], "pad_token_id": PAD, "temperature": 0.6}
FILES = {
    "chat_template.jinja": "{{ bos_token }}",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "tokenizer.model": "pieces",
}


@pytest.fixture(autouse=True)
def in_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chat_model(**config):
    source = write_source(Path("source"), eos_token_id=[END, END_OF_TURN], **config)
    write_tokenizer(source, eos_token="<|eot|>", pad_token="<pad>", model_max_length=8192)
    write(source / "generation_config.json", GENERATION)
    for name, text in FILES.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(text)
    return source


def settings(*overrides):
    return resolve_settings("toy", ["run.dir=run", "model.init_from=./source", *overrides])


def export(run, output="out", *options):
    assert outlast("export", run.root, "--output", output, *options).stderr == ""
    return Path(output)


def assert_kept(source, out):
    assert read(source / "config.json").items() <= read(out / "config.json").items()
    configs = [read(folder / "tokenizer_config.json") for folder in (source, out)]
    assert configs[0].items() <= configs[1].items()
    assert read(out / "generation_config.json") == GENERATION
    for name in ("tokenizer.json", *FILES):
        assert (out / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_cases(case, tmp_path):
    shutil.copytree(case, tmp_path, dirs_exist_ok=True)
    write_weights(tmp_path / "source")
    expected = read("expected.json")
    _, start, *later = (shlex.split(each)[1:] for each in expected["command"].split("&&"))
    if "exit" in expected:
        assert expected["stderr_mentions"] in outlast(*start, status=expected["exit"]).stderr
        assert not Path("run").exists()
        return
    stopped_at_step_1(resolve_settings(start[1], start[2:]))
    outlast(*later[0])
    if "values" in expected:
        assert expected["values"].items() <= read(expected["file"]).items()
    else:
        for name in ("config.json", "generation_config.json"):
            assert stop_tokens(read(f"out/{name}")) == expected["stop_tokens_include"]


@pytest.mark.parametrize(
    "config",
    [
        {"pad_token_id": PAD, "use_cache": False, "a_later_key": {"x": 1}},
        {"tie_word_embeddings": True, "rope_scaling": SCALING, "max_position_embeddings": 131072},
        {"rope_parameters": SCALING | {"rope_theta": 5e5}, "max_position_embeddings": 131072},
    ],
)
def test_all_is_kept_even_if_the_source_has_gone(config):
    source = chat_model(**config)
    run = stopped_at_step_1(settings())
    assert_kept(source.rename("moved"), export(run))


def test_a_fork_keeps_it_when_its_run_and_the_source_have_gone():
    source = chat_model()
    run = stopped_at_step_1(settings())
    source = source.rename("moved")
    outlast("fork", run.root, "--at", 1, "--output", "fork")
    shutil.rmtree(run.root)
    fork = RunDirectory.existing("fork")
    ScriptedRun(fork.read_settings()).end("stopped")
    assert_kept(source, export(fork))


def test_a_source_that_was_changed_since_does_not_reach_the_export():
    before = shutil.copytree(chat_model(), Path("before"))
    run = stopped_at_step_1(settings())
    write_source(Path("source"), max_position_embeddings=64)
    assert_kept(before, export(run))


def test_an_export_can_be_trained_on_and_exported_again():
    source = chat_model()
    first = export(stopped_at_step_1(settings()), "first", "--format=megatron")
    again = stopped_at_step_1(settings(f"model.init_from={first}", "run.dir=again"))
    assert_kept(source, export(again))


def test_what_training_changed_is_changed():
    chat_model(max_position_embeddings=32, torch_dtype="float16", auto_map={"AutoModel": "a.B"})
    write_tokenizer(Path("source"), model_max_length=32)
    web = prepare(Path("web"), numbered("w", 50), "./source", "<pad>")
    out = export(stopped_at_step_1(settings(f"data.paths={web}")))
    config = read(out / "config.json")
    assert config["max_position_embeddings"] == 64
    assert read(out / "tokenizer_config.json")["model_max_length"] == 64
    assert config["torch_dtype"] == "float32" and "auto_map" not in config
    for name in ("config.json", "generation_config.json"):
        assert read(out / name)["eos_token_id"] == [END, END_OF_TURN, PAD]


def test_data_that_ends_with_another_of_its_stop_tokens_changes_nothing():
    source = chat_model()
    web = prepare(Path("web"), numbered("w", 50), "./source", str(END))
    assert_kept(source, export(stopped_at_step_1(settings(f"data.paths={web}"))))


def test_a_stated_copy_of_the_tokenizer_gets_the_rest_from_the_source():
    source = chat_model()
    Path("bare").mkdir()
    shutil.copy(source / "tokenizer.json", "bare")
    assert_kept(source, export(stopped_at_step_1(settings("data.tokenizer=bare"))))


def test_the_sources_ids_are_dropped_with_its_tokenizer():
    content = read(chat_model(pad_token_id=PAD) / "tokenizer.json")
    content["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    write("source/tokenizer.json", content)
    out = export(stopped_at_step_1(settings("data.tokenizer=bytes")))
    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": 256}
    assert (ids | {"max_position_embeddings": 8192}).items() <= read(out / "config.json").items()
    assert read(out / "generation_config.json") == ids | {"temperature": 0.6}
    assert not (out / "chat_template.jinja").exists()


def test_a_run_from_a_seed_outlives_its_tokenizer():
    tokenizer = write_tokenizer(Path("llama"), pad_token="<pad>")
    overrides = ["run.dir=run", "data.tokenizer=./llama"]
    run = stopped_at_step_1(resolve_settings("toy", overrides))
    shutil.rmtree(tokenizer)
    ScriptedRun(resolve_settings("toy", overrides)).end("stopped")
    ids = {"bos_token_id": BEGIN, "pad_token_id": PAD, "eos_token_id": END}
    assert ids.items() <= read(export(run) / "config.json").items()


def test_the_users_own_folder_is_not_taken_for_the_runs_copy():
    chat_model()
    own = write_tokenizer(Path("run/tokenizer"), adds_bos=False) / "tokenizer.json"
    before = own.read_bytes()
    assert_kept(Path("source"), export(stopped_at_step_1(settings())))
    assert own.read_bytes() == before


def test_a_released_run_whose_source_has_gone_says_what_it_cannot_keep():
    source = chat_model()
    run = stopped_at_step_1(settings())
    (run.root / "tokenizer" / "copy-of.txt").unlink()
    for gone in (source, run.root / "init_from"):
        shutil.rmtree(gone)
    assert "stop tokens are not known" in outlast("export", run.root, "--output", "out").stderr
