import shutil
import threading
from types import SimpleNamespace

import pytest
from torch.distributed import HashStore

from outlast.run.errors import UserError
from outlast.run.runtime import kernel_cache
from outlast.run.settings import load_settings
from outlast.train.setup import kernel_handover
from outlast.train.setup.kernel_handover import KernelHandover


class Job:
    """Four nodes of two ranks, in two stages. Each node has a folder of its own."""

    def __init__(self, root, monkeypatch):
        cluster = "cluster={nodes: 4, ranks_per_node: 2}"
        overrides = [f"run.dir={root}/run", "parallel.pipeline=2", cluster]
        self.settings, self.archives = load_settings("toy", overrides), root / "run/cache/kernels"
        self.nodes = [root / f"node{index}" for index in range(4)]
        self.warnings, self._monkeypatch = [], monkeypatch
        for index, node in enumerate(self.nodes):
            node.mkdir(0o700)
            (node / f"kernel of stage {index // 2}").write_text(node.name)

    def start(self, call):
        store, config = HashStore(), SimpleNamespace(device="cuda", ranks=8)
        for rank in range(8):
            self._monkeypatch.setenv(kernel_cache.FOLDER, str(self.nodes[rank // 2]))
            client = SimpleNamespace(
                assignment=SimpleNamespace(rank=rank, config=config),
                send=lambda record: self.warnings.append(record.event.text),
            )
            call(KernelHandover(self.settings, client, store))

    def publish(self):
        self.start(KernelHandover.publish)
        for thread in threading.enumerate():
            if thread.name == "kernels":
                thread.join()


@pytest.fixture
def job(tmp_path, monkeypatch):
    return Job(tmp_path, monkeypatch)


def test_a_spare_gets_the_kernels_of_the_stage_that_it_joins(job):
    job.start(KernelHandover.fetch)
    job.publish()
    shutil.rmtree(spare := job.nodes[3])
    job.start(KernelHandover.fetch)
    assert {path.name: path.read_text() for path in spare.iterdir()} == {
        "kernel of stage 1": "node2"
    }
    assert job.warnings == []


def test_damaged_archives_cost_one_warning_and_are_replaced(job):
    job.publish()
    for archive in job.archives.iterdir():
        archive.write_text("not an archive")
    job.start(KernelHandover.fetch)
    job.publish()
    job.start(KernelHandover.fetch)
    (warning,) = job.warnings
    assert "could not be read" in warning


def test_a_folder_that_cannot_be_written_costs_one_warning(job):
    job.archives.parent.mkdir(parents=True)
    job.archives.touch()
    job.publish()
    (warning,) = job.warnings
    assert "could not be written" in warning


def test_stalled_storage_costs_one_warning(job, monkeypatch):
    job.publish()
    answered = threading.Event()
    monkeypatch.setattr(kernel_handover, "_FETCH_SECONDS", 0.001)
    monkeypatch.setattr(kernel_cache, "unpack", lambda *_: answered.wait())
    job.start(KernelHandover.fetch)
    answered.set()
    (warning,) = job.warnings
    assert "did not answer" in warning


def test_ranks_refuse_a_folder_that_others_can_now_write(job):
    job.nodes[0].chmod(0o777)
    with pytest.raises(UserError, match="is not this user's alone"):
        job.start(KernelHandover.fetch)
