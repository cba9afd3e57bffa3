import asyncio
import os
import socket

from outlast.launch import protocol as wire
from outlast.launch.agent import diagnostics
from outlast.launch.health.monitor import HealthMonitor
from outlast.run.settings.health import Health


def test_nccls_report_is_taken_where_there_is_one(monkeypatch):
    async def ras(reader, writer):
        await reader.readuntil(b"VERBOSE STATUS\n")
        writer.write(b"MISMATCH")
        writer.close()

    async def main():
        async with await asyncio.start_server(ras, "127.0.0.1", 0) as server:
            monkeypatch.setenv("NCCL_RAS_ADDR", f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
            return await diagnostics.nccl_report()

    assert asyncio.run(main()) == b"MISMATCH"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("NCCL_RAS_ADDR", f"127.0.0.1:{closed.getsockname()[1]}")
        assert asyncio.run(diagnostics.nccl_report()) == b""


def test_a_file_system_that_never_answers_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostics, "_STORAGE_SECONDS", 0.2)
    os.mkfifo(tmp_path / "log")
    assert asyncio.run(diagnostics._try_storage(diagnostics._tail, tmp_path / "log")) is None


def test_snapshot_traffic_takes_the_chosen_interface():
    assert diagnostics.address_of("lo") == "127.0.0.1"


def test_data_that_cannot_be_opened_is_a_finding_until_it_is_back(tmp_path):
    monitor, index = HealthMonitor(Health(), 0), tmp_path / "text.idx"
    check = wire.CheckHealth(False, [str(index)])
    (finding,) = diagnostics.check_health(monitor, check).findings
    assert (finding.check, finding.severity, finding.may_pass) == ("data", "exclude", True)
    assert f"cannot open {index}" in finding.message
    index.touch()
    assert diagnostics.check_health(monitor, check).findings == []
