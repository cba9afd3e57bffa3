import json
import os
import platform
import subprocess
import sys
from importlib import metadata

from outlast.run.frozen import copy_code
from outlast.run.journal import events as ev
from outlast.run.journal.reading import read_events
from outlast.run.system.software import rank_software, supervisor_software
from support.in_process import outlast
from support.scripted_run import ScriptedRun, settings_for

START = """
import sys
from outlast.run.control.opening import open_run
from outlast.run.settings import load_settings
settings = load_settings("toy", [f"run.dir={sys.argv[1]}"])
open_run(settings, lambda event: None, sys.argv[2:])[0].close()
"""


def changes(root):
    notices = [event.text for event in read_events(root / "journal") if type(event) is ev.Notice]
    return [text for text in notices if text.startswith("the software has changed")]


def test_a_start_with_other_code_says_so_and_one_with_a_frozen_copy_does_not(tmp_path):
    root, script = tmp_path / "run", tmp_path / "train.py"
    copy_code(tmp_path / "code")

    def start():
        frozen = os.environ | {"PYTHONPATH": str(tmp_path / "code")}
        subprocess.run([sys.executable, "-P", "-c", START, root, script], env=frozen, check=True)
        return [event for event in read_events(root / "journal") if type(event) is ev.Started][-1]

    script.write_text("activation = 'silu'")
    ScriptedRun(settings_for(root), script=[str(script)]).end("stopped")
    first = start().software
    assert (first["torch"], first["python"]) == (
        metadata.version("torch"),
        platform.python_version(),
    )
    assert changes(root) == []
    with (tmp_path / "code/outlast/train/model/config.py").open("a") as source:
        source.write("activation = 'gelu'\n")
    script.write_text("activation = 'gelu'")
    second = start().software
    assert changes(root) == [
        f"the software has changed: code was {first['code']} and is now {second['code']}, "
        f"script was {first['script']} and is now {second['script']}"
    ]


def test_the_libraries_of_an_image_are_those_that_its_ranks_report(tmp_path):
    assert set(supervisor_software([], in_image=True)) == {"code"}
    run = ScriptedRun(settings_for(tmp_path / "run"))
    upgraded = rank_software() | {"torch": "9.0"}
    for _ in range(2):
        run.write(ev.Restored(1, 0, "start", "CPU", "torch", 1.0, "stated", 1.0, 1, upgraded))
    run.end()
    assert json.loads(outlast("report", run.root, "--json").stdout)["software"] == upgraded
    (change,) = changes(run.root)
    assert f"torch was {metadata.version('torch')} and is now 9.0" in change
