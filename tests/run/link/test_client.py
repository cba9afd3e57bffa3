import contextlib
import os
import secrets
import socket
import subprocess
import sys

import msgspec

from outlast.run.link import messages as msg
from outlast.run.link.framing import LENGTH, body_length, frame

LINGERING = """
import atexit
from outlast.run.link.client import AgentClient
AgentClient()
atexit.register(input, "in an exit handler\\n")
"""


@contextlib.contextmanager
def lingering_rank():
    """Gives the process, and the agent's end of its link."""
    name, pipe = secrets.token_hex(), subprocess.PIPE
    environment = os.environ | {msg.AGENT_SOCKET: name, "LOCAL_RANK": "0"}
    with (
        socket.create_server("\0" + name, family=socket.AF_UNIX) as server,
        subprocess.Popen(
            [sys.executable, "-c", LINGERING], env=environment, stdin=pipe, stdout=pipe, stderr=pipe
        ) as rank,
        server.accept()[0] as link,
    ):
        assert isinstance(receive(link), msg.Hello)
        rank.stdout.readline()
        yield rank, link


def receive(link):
    length = body_length(link.recv(LENGTH.size, socket.MSG_WAITALL))
    return msgspec.json.decode(link.recv(length, socket.MSG_WAITALL), type=msg.FromRank)


def test_a_rank_in_its_exit_handlers_answers_a_probe_and_lives():
    with lingering_rank() as (rank, link):
        link.sendall(frame(msg.Probe()))
        assert isinstance(receive(link), msg.ProbeReply)
        rank.communicate(b"\n")
        assert rank.returncode == 0


def test_a_rank_whose_link_breaks_says_why_as_it_exits():
    with lingering_rank() as (rank, link):
        link.sendall(frame({"type": "Unheard"}))
        assert rank.wait() == 1
        assert b"Unheard" in rank.stderr.read()
