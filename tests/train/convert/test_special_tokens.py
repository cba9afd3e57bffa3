import json
import shutil

import pytest

from outlast.run.data import load_tokenizer
from outlast.run.data.catalogue import scan
from outlast.run.directory import RunDirectory
from outlast.run.settings import dump_settings
from outlast.train.convert.sources import settings_in_place
from outlast.train.convert.special_tokens import end_of_text, opening_tokens
from outlast.train.convert.tokenizer import _bytes_tokenizer
from outlast.train.prepare.job import Job
from support.shards import data_settings, numbered, write_jsonl

BEGIN, CHOSEN_END = 257, 0
# The form that Llama 3's has.
POST_PROCESSOR = {
    "type": "Sequence",
    "processors": [
        {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False, "use_regex": True},
        {
            "type": "TemplateProcessing",
            "single": [
                {"SpecialToken": {"id": "<|begin|>", "type_id": 0}},
                {"Sequence": {"id": "A", "type_id": 0}},
            ],
            "pair": [
                {"Sequence": {"id": "A", "type_id": 0}},
                {"Sequence": {"id": "B", "type_id": 1}},
            ],
            "special_tokens": {
                "<|begin|>": {"id": "<|begin|>", "ids": [BEGIN], "tokens": ["<|begin|>"]}
            },
        },
    ],
}


@pytest.fixture
def settings(tmp_path):
    """Of a run whose data was prepared with an end-of-text token of the user's choice."""
    content = _bytes_tokenizer() | {"post_processor": POST_PROCESSOR}
    content["added_tokens"] += [content["added_tokens"][0] | {"id": BEGIN, "content": "<|begin|>"}]
    (name := tmp_path / "tokenizer.json").write_text(json.dumps(content))
    (data := tmp_path / "data").mkdir()
    source = write_jsonl(data / "web.jsonl", numbered("w", 50))
    Job([source], f"{data}/web", load_tokenizer(str(name), str(CHOSEN_END)), overwrite=True).run()
    settings = data_settings(tmp_path, [f"{data}/web"], f"data.tokenizer={name}")
    scan(settings).keep(settings)
    RunDirectory.of(settings).settings.write_text(dump_settings(settings))
    return settings


@pytest.mark.parametrize("gone", ["data", "moved/cache"])
def test_a_moved_run_knows_its_end_of_text_from_its_cache_or_its_data(settings, tmp_path, gone):
    moved = RunDirectory((tmp_path / "run").rename(tmp_path / "moved"))
    shutil.rmtree(tmp_path / gone)
    assert end_of_text(settings_in_place(moved)) == CHOSEN_END


def test_only_a_model_that_has_seen_begin_of_text_is_given_it(settings):
    assert opening_tokens(settings) == []
    model = settings.model.model_copy(update={"init_from": "meta-llama/Meta-Llama-3-8B"})
    assert opening_tokens(settings.model_copy(update={"model": model})) == [BEGIN]
