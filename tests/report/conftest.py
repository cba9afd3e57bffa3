import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.wandb_server import WandbServer

os.environ["WANDB_ERROR_REPORTING"] = "false"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Nobody is logged in, and the only W&B server that a client knows of is this stand-in."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "XDG_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("NETRC", str(tmp_path / "home" / ".netrc"))
    monkeypatch.chdir(tmp_path)
    with WandbServer() as server:
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        yield server
        server.shutdown()


@pytest.fixture
def api_key(monkeypatch):
    key = "0123456789abcdef" * 2 + "01234567"
    monkeypatch.setenv("WANDB_API_KEY", key)
    return key


@pytest.fixture
def outlast():
    def start(*arguments):
        command = [Path(sys.executable).with_name("outlast"), *arguments]
        started.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    started = []
    yield start
    for process in started:
        with process:
            process.kill()
