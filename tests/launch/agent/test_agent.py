import asyncio
import contextlib
import os
import re
import sys

import msgspec
import psutil
import pytest

from outlast.launch import protocol as wire
from outlast.launch.agent.agent import serve_node
from outlast.launch.channel import Channel
from outlast.launch.diagnosis import classify
from outlast.run.settings import load_settings
from support.runs import wait_for
from support.scripted_run import ScriptedRun, settings_for

SUPERVISOR = """
import asyncio, sys, msgspec
from outlast.launch.channel import Channel
from outlast.launch.local import LocalScheduler
from outlast.launch.protocol import Join
from outlast.run.settings import load_settings

async def supervise(channel):
    print((await channel.receive(msgspec.json.Decoder(Join))).agent.pid, flush=True)
    await asyncio.Event().wait()

async def main():
    _, address = await Channel.listen("127.0.0.1", b"secret", supervise)
    LocalScheduler(load_settings("toy", sys.argv[1:])).start(address, b"secret")
    await asyncio.Event().wait()

asyncio.run(main())
"""


def test_a_stopped_agent_does_not_outlive_its_supervisor(run):
    run.path.mkdir()
    run.spawn([sys.executable, "-c", SUPERVISOR, f"run.dir={run.path}"])
    agent = psutil.Process(int(run.until(lambda: run.output)))
    agent.suspend()
    wait_for(lambda: agent.status() == psutil.STATUS_STOPPED)
    run.process.kill()
    wait_for(lambda: not run.processes())


def test_an_agent_that_has_joined_is_heard_from_while_others_are_awaited():
    async def scenario():
        heard, decoder = [], msgspec.json.Decoder(wire.Join | wire.Heartbeat)

        async def supervise(channel):
            heard.extend([await channel.receive(decoder) for _ in range(3)])
            channel.send(wire.Shutdown())

        _, address = await Channel.listen("127.0.0.1", b"secret", supervise)
        await serve_node("a", address, b"secret")
        return [type(message) for message in heard]

    assert asyncio.run(scenario()) == [wire.Join, wire.Heartbeat, wire.Heartbeat]


def test_a_node_that_cannot_see_the_data_says_so_before_it_trains(tmp_path):
    settings = load_settings("toy", [f"run.dir={tmp_path}"]).model_dump_json()

    async def scenario():
        heard, decoder = [], msgspec.json.Decoder(wire.FromAgent | wire.Join)

        async def supervise(channel):
            channel.send(wire.Prepare(settings, [], None, [__file__, "/unmounted/a.idx"], id=1))
            while not isinstance(reply := await channel.receive(decoder), wire.Prepared):
                pass
            heard.append(reply.error)
            channel.send(wire.Shutdown())

        _, address = await Channel.listen("127.0.0.1", b"secret", supervise)
        await serve_node("a", address, b"secret")
        return heard

    (error,) = asyncio.run(scenario())
    assert "cannot open /unmounted/a.idx" in error


@pytest.mark.parametrize("ending", ["finished", "stopped"])
def test_an_agent_that_outlives_a_finished_run_leaves_nothing(run, ending):
    settings = settings_for(run.path)
    ScriptedRun(settings).end(ending)

    async def scenario():
        async def supervise(channel):
            await channel.receive(msgspec.json.Decoder(wire.Join))
            channel.send(wire.Prepare(settings.model_dump_json(), [], id=1))
            decoder = msgspec.json.Decoder(wire.FromAgent)
            while not isinstance(await channel.receive(decoder), wire.Prepared):
                pass

        _, address = await Channel.listen("127.0.0.1", b"secret", supervise)
        await serve_node("a", address, b"secret")

    asyncio.run(scenario())
    assert run.directory.checkpoints.unreported_steps("a").exists() == (ending == "stopped")


async def prepare_an_agent_and_hang_up(settings, log):
    """Gives the exit status of a real agent that writes to `log`."""

    async def supervise(channel):
        channel.send(wire.Prepare(settings.model_dump_json(), ["train.py", "--key=private"], id=1))
        decoder = msgspec.json.Decoder(wire.FromAgent | wire.Join)
        while not isinstance(await channel.receive(decoder), wire.Prepared):
            pass

    _, (host, port) = await Channel.listen("127.0.0.1", b"secret", supervise)
    command = [sys.executable, "-m", "outlast.launch.agent", "a", host, str(port)]
    environment = os.environ | {wire.SECRET: b"secret".hex()}
    agent = await asyncio.create_subprocess_exec(*command, env=environment, stdout=log, stderr=log)
    try:
        return await asyncio.wait_for(agent.wait(), 200)
    finally:
        with contextlib.suppress(ProcessLookupError):
            agent.kill()


def test_the_log_says_when_the_agent_joined_and_lost_its_supervisor(run, tmp_path):
    with (tmp_path / "log").open("wb") as log:
        assert asyncio.run(prepare_an_agent_and_hang_up(settings_for(run.path), log)) == 0
    text = (tmp_path / "log").read_text()
    time = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d"
    assert re.fullmatch(f"{time} a joined the supervisor.*\n{time} .*supervisor is lost.*\n", text)
    assert "private" not in text and b"secret".hex() not in text
    assert classify(text) is None


def test_an_agent_whose_log_is_stalled_still_answers_saves_and_exits(run):
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb"), os.fdopen(writer, "wb") as log:
        os.set_blocking(writer, False)
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(writer, bytes(4096))
        os.set_blocking(writer, True)
        assert asyncio.run(prepare_an_agent_and_hang_up(settings_for(run.path), log)) == 0
    assert run.directory.checkpoints.unreported_steps("a").exists()
