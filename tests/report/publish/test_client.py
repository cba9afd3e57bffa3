import subprocess
import sys

import pytest

CHOOSE = """
from outlast.report.publish.client import choose_mode
from outlast.run.settings.publishing import Wandb
print(choose_mode(Wandb()))
"""


@pytest.mark.parametrize(("variable", "expected"), [(None, "online"), ("offline", "offline")])
def test_auto_finds_a_stored_login_and_asks_no_server(
    tmp_path, server, monkeypatch, variable, expected
):
    host = server.url.removeprefix("http://")
    (tmp_path / "home/.netrc").write_text(f"machine {host} login user password {'k' * 40}\n")
    if variable:
        monkeypatch.setenv("WANDB_MODE", variable)
    callers = []
    server.verify_request = lambda request, address: callers.append(address)
    assert subprocess.check_output([sys.executable, "-c", CHOOSE], text=True).strip() == expected
    assert not callers
