import ast
import sys

import pytest

from outlast.train.entry.script_imports import import_leading, leading_imports

HARMLESS = ['"""A script."""', "import os, torch.nn as nn", "from transformers import Trainer"]


@pytest.mark.parametrize(
    "line",
    [
        "os.environ['HF_HOME'] = '/scratch'",
        "import unsloth",
        "import numpy, my_settings",
        "from . import settings",
        "from datasets import mine",
    ],
)
def test_only_libraries_before_any_of_the_users_code_are_imported_early(line, tmp_path):
    (tmp_path / "datasets.py").touch()
    (tmp_path / "transformers").mkdir()  # a folder with no __init__.py hides nothing
    text = "\r\n".join([*HARMLESS, line, "import lightning"]).encode("utf-8-sig")
    early = leading_imports(text, tmp_path)
    assert list(map(ast.dump, early)) == list(map(ast.dump, ast.parse("\n".join(HARMLESS)).body))


def test_they_are_imported_and_a_fault_is_left_to_the_script(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    (script := tmp_path / "train.py").write_text("import colorsys\nfrom os import nothing\n")
    import_leading(script, tmp_path)
    assert "colorsys" in sys.modules
    script.write_text("import (")
    import_leading(script, tmp_path)
