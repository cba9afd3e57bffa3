"""Users' own code, as far as it goes with no ranks: naming, checking, freezing and importing."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from outlast.run.callbacks import check_callbacks
from outlast.run.control.opening import open_run
from outlast.run.directory import RunDirectory
from outlast.run.errors import UserError
from outlast.run.frozen import FrozenRun
from outlast.run.journal import events as ev
from outlast.run.schedule.values import with_values
from outlast.run.settings import load_settings
from outlast.run.user_code.copies import copied_files
from support.runs import OUTLAST, Run
from support.scripted_run import ScriptedRun, settings_for

PROJECT = {
    "mine.py": "import json, helper\nfrom pack.deep import where\n"
    "class Mine:\n    def __init__(self, rate, *, name='a'): pass\n"
    "    said = helper.WORD, where.WORD, helper.lazy()\n",
    "helper.py": "\ufefffrom pathlib import Path\r\nWORD = 'old'\r\n"
    "def lazy():\r\n    import late\r\n    return late.WORD, str(Path(__file__).parent)\r\n",
    "late.py": "WORD = 'old'",
    "pack/__init__.py": "",
    "pack/__main__.py": "from .deep import where\nprint(where.WORD)",
    "pack/base.py": "WORD = 'old'",
    "pack/deep/where.py": "from ..base import WORD",
    "pack/unused.py": "",
    "keys.py": "TOKEN = 'secret'",
    "json/data.bin": "a data set",
    ".env": "TOKEN=secret",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        (file := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode())
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def with_callbacks(project, *entries):
    return settings_for(project.parent / "run", f"train.callbacks={json.dumps(entries)}")


def freeze(settings, script=()):
    (frozen := FrozenRun.next_of(RunDirectory.of(settings))).freeze(settings, script)
    return frozen


def run_frozen(frozen, code):
    start = (
        "import pathlib, runpy; from outlast.run.user_code import copies, loading; "
        f"copies.import_from_copies(pathlib.Path({str(frozen.modules)!r})); "
    )
    return subprocess.check_output([sys.executable, "-c", start + code], text=True, cwd="/").strip()


def test_what_a_callback_imports_is_frozen_and_runs_when_edited_or_gone(project, monkeypatch):
    settings = with_callbacks(project, "mine.py:Mine")
    frozen = freeze(settings)
    copies = dict(copied_files(frozen.modules))
    unwanted = {"keys.py", "pack/unused.py", "pack/__main__.py", "json/data.bin", ".env"}
    assert set(copies) == {str(project / name) for name in PROJECT.keys() - unwanted}
    assert {copy.stat().st_mode & 0o777 for copy in copies.values()} == {0o600}
    frozen.refuse_unless_mine()

    monkeypatch.chdir("/")
    (entry,) = frozen.read_settings().train.callbacks
    code = f"print(loading.load_class({entry.class_path!r}, object, 'key').said)"
    expected = str(("old", "old", ("old", str(project))))
    for file in project.rglob("*.py"):
        file.write_bytes(file.read_bytes().replace(b"old", b"new"))
    assert run_frozen(frozen, code) == expected
    again = freeze(settings)
    assert run_frozen(again, code) == expected.replace("'old'", "'new'")
    assert again.read_origin().software["modules"] != frozen.read_origin().software["modules"]
    shutil.rmtree(project)
    assert run_frozen(frozen, code) == expected


def test_a_module_that_is_run_or_named_is_frozen_unless_it_is_installed(project, monkeypatch):
    frozen = freeze(with_callbacks(project), ["-m", "pack", "--flag"])
    monkeypatch.syspath_prepend(project)
    named = freeze(with_callbacks(project, "pack.base:Mine", "yaml:Loader"))
    assert set(dict(copied_files(named.modules))) == {
        str(project / "pack" / name) for name in ("__init__.py", "base.py")
    }
    (project / "pack/base.py").write_text("WORD = 'new'")
    assert run_frozen(frozen, "runpy.run_module('pack', run_name='__main__')") == "old"
    assert not freeze(with_callbacks(project), ["-m", "pytest"]).modules.exists()


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ("mine.py", "should be `path/file.py:Class`"),
        ({"class_path": "mine.py:Mine", "arg": {}}, "Did you mean train.callbacks.args"),
        ("gone.py:Mine", r"cannot read /\S+/gone.py: No such file"),
        ("mine.py:Main", "has no class Main. It has Mine"),
        ("mine.py:Mine", "needs rate in its args"),
        (
            {"class_path": "mine.py:Mine", "args": {"rat": 1}},
            "'rat'. It takes rate, name",
        ),
        ("no_such.place:Mine", "no module no_such. Install it, or .* no_such/place.py:Mine"),
        ("broken.py:Mine", "unfinished.py, line 2"),
    ],
)
def test_a_bad_callback_is_refused_before_anything_is_written(project, entry, problem):
    (project / "broken.py").write_text("from unfinished import Mine")
    (project / "unfinished.py").write_text("\nclass Mine(")
    with pytest.raises(UserError, match=problem):
        open_run(with_callbacks(project, entry), lambda event: None)
    assert not (project.parent / "run").exists()


def test_a_module_that_only_the_job_may_have_is_left_to_its_ranks(project):
    settings = load_settings(
        "toy", ["train.callbacks=[no_such:Mine]", "slurm.setup=[module load x]"]
    )
    check_callbacks(settings, [], in_job=True)
    with pytest.raises(UserError, match="no module no_such"):
        check_callbacks(settings, [], in_job=False)
    with pytest.raises(UserError, match="no script would run it"):
        check_callbacks(settings, ["train.py"], in_job=True)


def test_submit_checks_a_callback_without_importing_it(project):
    (project / "heavy.py").write_text("raise SystemExit('imported')\nclass Heavy: pass")
    command = [OUTLAST, "submit", "toy", "--dry-run"]
    ended = subprocess.run(
        [*command, "train.callbacks=[heavy.py:Light]"], capture_output=True, text=True
    )
    assert "has no class Light. It has Heavy" in ended.stderr and "imported" not in ended.stderr


def test_no_request_can_name_code(project):
    with pytest.raises(UserError, match="cannot be changed like this"):
        with_values(with_callbacks(project), {"train.callbacks": ["mine.py:Mine"]})


def test_a_resume_may_add_or_move_a_callback_and_drops_one_only_when_told(project):
    def resume(*entries):
        run = ScriptedRun(with_callbacks(project, *entries)).launch().train(5).save()
        run.end("stopped")
        return run

    mine = {"class_path": "mine.py:Mine", "args": {"rate": 1}}
    resume(mine)
    with pytest.raises(UserError, match=r"leaves out Mine: .*mine.py:Mine, enabled: false"):
        resume()
    (project / "mine.py").rename(project / "moved.py")
    moved = mine | {"class_path": "moved.py:Mine"}
    resume(moved, moved)
    with pytest.raises(UserError, match="leaves out Mine#2"):
        resume(moved)
    resume(mine | {"enabled": False}, mine | {"enabled": False})
    notices = Run(resume().root).events(ev.Notice)
    assert sum(each.text.startswith("train.callbacks was") for each in notices) == 3


def test_each_example_is_short():
    examples = (Path(__file__).parents[2] / "examples").glob("*.py")
    assert max(len(example.read_text().splitlines()) for example in examples) < 60
