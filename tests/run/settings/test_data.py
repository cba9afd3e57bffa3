import pytest

from outlast.run.errors import UserError
from outlast.run.settings import Settings, load_settings
from support.stored_settings import dump_settings


def sources(value):
    paths = load_settings("toy", [f"data.paths={value}"]).data.paths
    return [(source.path, source.weight) for source in paths]


@pytest.mark.parametrize(
    "value",
    [
        "[0.7, /a, 0.3, /b]",
        "['0.7', /a.bin, '0.3', /b.idx]",
        "0.7 /a 0.3 /b",
        "[[0.7, /a], [/b, 0.3]]",
        "{/a: 0.7, /b: 0.3}",
        "[{/a: 0.7}, {/b: 0.3}]",
        "[{path: /a, weight: 0.7}, {path: [/b], weight: 0.3, name: b}]",
    ],
)
def test_every_way_to_write_a_blend_means_the_same(value):
    assert sources(value) == [(("/a",), 0.7), (("/b",), 0.3)]


def test_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    assert sources("my data/web") == [((f"{tmp_path}/my data/web",), None)]
    assert sources("[~/web-*, sample]") == [(("/home/me/web-*",), None), (("sample",), None)]


@pytest.mark.parametrize(
    ("value", "rule"),
    [
        ("[]", "should name a prepared prefix"),
        ("[/a, 0.7]", "a path after each weight"),
        ("[0.7, /a, /b]", "to every source, or to none"),
        ("[0, /a]", "a weight above 0"),
        ("[-1, /a]", "greater than or equal to 0"),
        ("[{path: /a, name: x}, {path: /b, name: x}]", "a name of its own"),
        ("[{path: /a, wieght: 1}]", "Did you mean data.paths.weight"),
        ("['s3://bucket/a']", "mounted file system"),
    ],
)
def test_an_impossible_blend_is_explained(value, rule):
    with pytest.raises(UserError, match=rule):
        sources(value)


def test_settings_survive_being_stored(tmp_path):
    blend = "[{path: [a, 'b-*'], weight: 1e-5, name: '7'}, 3, sample]"
    settings = load_settings("toy", [f"data.paths={blend}", "data.tokenizer=./mine"])
    (tmp_path / "kept.yaml").write_text(dump_settings(settings))
    assert load_settings(str(tmp_path / "kept.yaml")) == settings
    assert Settings.model_validate_json(settings.model_dump_json()) == settings
