import re
from pathlib import Path

import pytest
from annotated_types import Ge, Gt, Le, Lt

from outlast.report.summary.figures import build_report
from outlast.run.errors import UserError
from outlast.run.settings import load_settings
from outlast.run.settings.explain import all_fields
from outlast.run.settings.loading import recipes
from outlast.run.settings.stored import store_tree
from support.journals import running
from support.stored_settings import dump_settings

PLAIN = "optimizer:\n  lr: 0.0003\ntrain:\n  steps: 1000\n"


@pytest.fixture
def write(tmp_path):
    def write(content, name="mine.yaml"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return write


def refusal(config, *overrides):
    with pytest.raises(UserError) as raised:
        load_settings(config, overrides)
    return str(raised.value)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-16-le"),
        f"# café\n{PLAIN}\x1a".encode("cp1252"),
        PLAIN.replace("0.0003", "3e-4").replace("1000", "1_000"),
        PLAIN.replace("0.0003", "3E-4").replace("1000", "1e3"),
        PLAIN.replace("1000", "01000"),
        PLAIN.replace("1000", '"1000"  # quoted'),
        "---\n" + PLAIN + "model:\nfaults: ~\n",
    ],
)
def test_files_as_people_save_them_load_the_same(write, content):
    plain = load_settings(write(PLAIN))
    assert (plain.optimizer.lr, plain.train.steps) == (3e-4, 1000)
    assert load_settings(write(content)) == plain


def test_a_file_extends_a_recipe_and_overrides_come_last(write):
    write("extends: toy\ntrain: {steps: 7, seq_len: 32}\nmodel:\n", "base.yaml")
    settings = load_settings(write("extends: base.yaml\ntrain: {steps: 8}"), ["train.seq_len=16"])
    assert (settings.train.steps, settings.train.seq_len) == (8, 16)
    assert settings.optimizer == load_settings("toy").optimizer
    assert settings.run.dir == str(Path.cwd() / "runs" / "mine")


def test_a_tilde_is_the_home_folder():
    assert load_settings("toy", ["run.dir=~/a b"]).run.dir == str(Path.home() / "a b")


@pytest.mark.parametrize("recipe", recipes())
def test_the_resolved_copy_loads_back(write, recipe):
    settings = load_settings(recipe, ["checkpoint.interface='1e5'"])
    assert load_settings(write(dump_settings(settings))) == settings


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("train.stepz=3", "Did you mean train.steps?"),
        ("trian.steps=3", "Did you mean train.steps?"),
        ("train.lr=1", "Did you mean optimizer.lr?"),
        ("model.num_layers=1", "Did you mean model.layers?"),
        ("optimizer.warmup=1", "Did you mean optimizer.warmup_steps?"),
        ("train.steps=0", "train.steps=0: should be greater than or equal to 1. For example"),
        ("watchdog.slowdown_ratio=0.9", "should be greater than 1"),
        ("watchdog.straggler_ratio=0.9", "should be greater than 1"),
        ("numerics.spike_ratio=1", "should be greater than 1"),
        ("train.steps=yes", "should be a number"),
        ("train.precision=fp16", "'fp32', 'bf16' or 'fp8'"),
        ("checkpoint.every_steps=often", "should be 'auto'"),
        ("optimizer.lr=.nan", "optimizer.lr=.nan"),
        ("train.steps", "is not key=value"),
        ("train.steps=[", "not valid YAML"),
        ("train.steps=!!bool x", "not valid YAML"),
        ("faults=[{kind: kill, step: 1}]", "needs a rank"),
        ("faults=[{kind: kill, step: 1, rank: 1}]", "the last rank is 0"),
        ("faults=[{kind: kill, rank: 0}]", "faults[0].step is missing"),
    ],
)
def test_a_bad_override_is_explained(override, words):
    assert words in refusal("toy", override)


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.hidden=66"],
        ["model.kv_heads=3"],
        ["parallel.tensor=2"],
        ["parallel.virtual_stages=2"],
        ["train.global_batch=7"],
        ["train.gradient_precision=bf16"],
        ["cluster.nodes=8", "parallel.pipeline=8", "train.micro_batch=1"],
        ["cluster.nodes=3", "parallel.pipeline=3", "parallel.virtual_stages=2"],
        ["cluster.min_nodes=2"],
        ["cluster.ranks_per_node=4", "parallel.tensor=4"],
        ["cluster.ranks_per_node=2", "parallel.context=2", "train.seq_len=30"],
    ],
)
def test_an_impossible_value_comes_with_one_that_works(overrides):
    suggestions = re.findall(r"Try (\S+)\.$", refusal("toy", *overrides), re.MULTILINE)
    assert suggestions
    load_settings("toy", overrides + suggestions)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("train:\n  steps: 1\n  steps: 2\n", "'steps' is given twice, on lines 2 and 3"),
        ("train:\n\tsteps: 1\n", "Line 2 is indented with a tab"),
        ("extends:\xa0toy\ntrain:\n", "Line 1 has a no-break space"),
        ("train:\n\xa0\xa0steps: 1\n", "\\xa0\\xa0steps is not a setting"),
        ("", "should hold sections"),
        ("extends:\n", "should name one recipe or file"),
        ("1: 2\n", "1 is not a setting"),
        ("- a list\n", "should hold sections"),
        ("extends: mine.yaml\n", "extends itself"),
        ("train.steps: 5\n", "indented under `train:`"),
        (b"run: {dir: caf\xe9}", "not UTF-8"),
        ("a: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_explained(write, content, words):
    assert words in refusal(write(content))


def test_an_unknown_recipe_gets_the_nearest():
    assert "Did you mean drill?" in refusal("dril")


def test_no_field_states_a_bound_that_its_type_would_overrule():
    for key, field in all_fields():
        kinds = [type(each) for each in field.metadata if isinstance(each, Gt | Ge | Lt | Le)]
        assert len(kinds) == len(set(kinds)), key


def test_a_run_that_stored_a_ratio_below_one_still_opens(tmp_path):
    story = running().train(3)
    stored = story.events[0].settings
    stored["watchdog"]["straggler_ratio"] = stored["numerics"]["spike_ratio"] = 0.9
    store_tree(tmp_path, stored)
    (tmp_path / "journal/0001").mkdir(parents=True)
    settings = load_settings(str(tmp_path / "settings.yaml"))
    assert (
        settings.watchdog.straggler_ratio == settings.numerics.spike_ratio == pytest.approx(1, 1e-5)
    )
    assert build_report(story.ledger()) == build_report(running().train(3).ledger())
