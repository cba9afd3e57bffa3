import pytest

from support.runs import SCRIPTS


class Steps:
    """Steers support/scripts/steps.py."""

    def __init__(self, folder):
        self.folder = folder
        self.command = [SCRIPTS / "steps.py", folder]

    def do(self, code, rank=None):
        (self.folder / "next").write_text(code)
        (self.folder / "next").replace(self.folder / ("always" if rank is None else f"rank-{rank}"))

    def finish(self):
        (self.folder / "finish").touch()


@pytest.fixture
def script(tmp_path):
    return Steps(tmp_path)
