import gc
import signal

import pytest

from outlast.run.system.logs import configure_logging
from support.engine import engine as engine
from support.runs import Run

# A shell's background jobs ignore Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing torch makes a million objects, which every full collection would go through."""
    gc.disable()
    result = yield
    gc.freeze()
    gc.enable()
    return result


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no worker is left with one at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(autouse=True, scope="session")
def _keep_out_of_the_home_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OUTLAST_HISTORY", str(tmp_path_factory.mktemp("history")))
        patch.setenv("WANDB_MODE", "disabled")
        patch.delenv("SLURM_JOB_ID", raising=False)
        yield


@pytest.fixture(autouse=True)
def _log_as_a_command_does():
    configure_logging(times=False)


@pytest.fixture
def run(tmp_path):
    with Run(tmp_path / "run") as run:
        yield run
