from pathlib import Path

import pytest

from outlast.run.errors import UserError
from outlast.run.settings import load_settings
from outlast.run.settings.for_scripts import config_and_overrides


def settings_for(*arguments, script=("lab/train: 2.py",)):
    return load_settings(*config_and_overrides(arguments, script))


def test_a_script_needs_no_file_and_any_number_of_ranks_will_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a=b.yaml").write_text("cluster: {nodes: 7, ranks_per_node: 3}")
    assert settings_for().run.dir == str(tmp_path / "runs/train: 2")
    assert settings_for(script=["-m", "lab.main"]).run.dir == str(tmp_path / "runs/lab.main")
    assert settings_for("cluster.nodes=5", "run.dir=mine").run.dir == str(tmp_path / "mine")
    assert settings_for("a=b.yaml").ranks == 21
    with pytest.raises(UserError, match=r"cluster\.nodes"):
        settings_for("cluster.nodes=many")
