"""A sleeping copy of a torchrun that has done its imports. The agent wakes it as the next one."""

import contextlib
import os
import socket
import time

import msgspec

from ...run.link import messages as msg
from ...run.link.framing import LENGTH, body_length, frame
from ...run.system.processes import die_with_parent, name_process


def leave_reserve(warning: str | None) -> bool:
    """False at once in this process. True in the copy, once it has been woken."""
    agent = os.getppid()
    # Through a go-between that exits, so that the agent adopts the copy and it outlives this one.
    if go_between := os.fork():
        os.waitpid(go_between, 0)
        return False
    go_between = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == go_between:
        time.sleep(0.001)
    die_with_parent()
    name_process("outlast-reserve")
    if os.getppid() != agent or not (wake := _sleep(warning)):
        os._exit(0)
    name_process("torchrun")
    os.environ.pop(msg.STANDBY, None)
    os.environ.update(wake.environment)
    return True


def _sleep(warning: str | None) -> msg.Wake | None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as link:
        link.connect("\0" + os.environ[msg.AGENT_SOCKET])
        link.sendall(frame(msg.ForkServerReady(warning)))
        # Not sooner: until the agent can know of it, it is to die with its torchrun's group.
        os.setsid()
        if prefix := link.recv(LENGTH.size, socket.MSG_WAITALL):
            body = link.recv(body_length(prefix), socket.MSG_WAITALL)
            return msgspec.json.decode(body, type=msg.Wake)
    return None
