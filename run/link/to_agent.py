"""The link of a supervised rank. Its threads keep reporting while the main one is stuck."""

import faulthandler
import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable

import msgspec

from ..system import linux
from . import messages as msg
from .base import ControlClient
from .framing import LENGTH, body_length, frame

BEAT_SECONDS = 0.25


class AgentClient(ControlClient):
    current: "AgentClient | None" = None
    """This process's link, if it is supervised."""

    describe_device: Callable[[], tuple[str, float, str]]
    """For a user's script: its device's name, peak FLOP/s, and where that figure comes from."""

    def __init__(self) -> None:
        super().__init__()
        self.on_question: Callable[[msg.Probe | msg.KeepEvidence], None] = self._answer_unaided
        self.on_beat: Callable[[], None] = lambda: None
        self.on_step: Callable[[], None] = lambda: None
        self._socket = socket.socket(socket.AF_UNIX)
        # Removed, so that the rank's own children do not take themselves for ranks.
        self._socket.connect("\0" + os.environ.pop(msg.AGENT_SOCKET))
        self._sending = threading.Lock()
        # The signal handler itself writes the stacks, so this works while the GIL is held.
        stacks = linux.memfd_create("stacks")
        faulthandler.register(msg.STACKS_SIGNAL, stacks, all_threads=True)
        self.send(msg.Hello(self.local_rank, stacks))
        threading.Thread(target=self._listen, name="link", daemon=True).start()
        AgentClient.current = self

    def await_assignment(self, store_port: int | None) -> msg.Assignment:
        self.send(msg.ImportsDone(store_port))
        self.wait_until(lambda: hasattr(self, "assignment"))
        if os.environ.pop(msg.HEED_SIGTERM, None):  # it inherited its torchrun's deafness
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.enter("starting")
        threading.Thread(target=self._keep_beating, name="beat", daemon=True).start()
        self.report_suspensions()
        return self.assignment

    def beat(self) -> msg.Heartbeat:
        return msg.Heartbeat(
            self.step, self.phase, time.monotonic() - self.moved_at, self.busy_seconds
        )

    def send(self, message: msg.FromRank) -> None:
        try:
            with self._sending:
                self._socket.sendall(frame(message))
        except OSError:
            os._exit(1)  # the agent is gone

    def _answer(self, question: msg.Probe | msg.KeepEvidence) -> None:
        try:
            threading.Thread(target=self.on_question, args=[question], daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread during a script's exit handlers
            self._answer_unaided(question)

    def _answer_unaided(self, question: msg.Probe | msg.KeepEvidence) -> None:
        probed = isinstance(question, msg.Probe)
        self.send(msg.ProbeReply(self.beat(), []) if probed else msg.EvidenceKept())

    def _keep_beating(self) -> None:
        while True:
            self.on_beat()
            self.send(self.beat())
            time.sleep(BEAT_SECONDS)

    def _listen(self) -> None:
        decoder: msgspec.json.Decoder[msg.ToRank] = msgspec.json.Decoder(msg.ToRank)
        try:
            with self._socket.makefile("rb") as stream:
                while prefix := stream.read(LENGTH.size):
                    message = decoder.decode(stream.read(body_length(prefix)))
                    if isinstance(message, msg.Probe | msg.KeepEvidence):
                        self._answer(message)
                    else:
                        self.receive(message)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
