import asyncio
import os
import socket

from outlast.launch.agent import inquest, machine


def test_nccls_report_is_taken_where_there_is_one(monkeypatch):
    async def ras(reader, writer):
        await reader.readuntil(b"VERBOSE STATUS\n")
        writer.write(b"MISMATCH")
        writer.close()

    async def main():
        async with await asyncio.start_server(ras, "127.0.0.1", 0) as server:
            monkeypatch.setenv("NCCL_RAS_ADDR", f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
            return await inquest.nccl_report()

    assert asyncio.run(main()) == b"MISMATCH"
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("NCCL_RAS_ADDR", f"127.0.0.1:{closed.getsockname()[1]}")
        assert asyncio.run(inquest.nccl_report()) == b""


def test_a_file_system_that_never_answers_is_given_up_on(tmp_path, monkeypatch):
    monkeypatch.setattr(inquest, "_STORAGE_SECONDS", 0.2)
    os.mkfifo(tmp_path / "log")
    assert asyncio.run(inquest._bounded(inquest._tail, tmp_path / "log")) is None


def test_snapshot_traffic_takes_the_chosen_interface():
    assert machine.address_of("lo") == "127.0.0.1"
