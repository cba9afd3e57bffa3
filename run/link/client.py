"""The rank's end of its connection to the agent.

Training talks to a `ControlClient`. `AgentClient` connects that to an agent. Under plain torchrun,
train/entry/standalone_client.py does the agent's and the supervisor's work in the rank itself.
"""

import faulthandler
import os
import signal
import socket
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from ..journal import events as ev
from ..saving.intervals import Intervals
from ..schedule.values import OPERATIONAL, with_values
from ..settings import Settings
from ..system import linux
from . import messages as msg
from .framing import LENGTH, body_length, frame
from .stacks import read_own_stacks
from .suspension import SuspensionWatch

HEARTBEAT_SECONDS = 0.25


class ControlClient(ABC):
    """Reports a rank's progress, and keeps what the rank has been told.

    The rank's main thread calls it, and another thread delivers messages to `receive`. What both
    of them change, which is the copies that are under way, is private and guarded by one lock.
    """

    assignment: msg.Assignment
    intervals: Intervals

    def __init__(self) -> None:
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.step = 0
        """The last step that is complete."""
        self.phase: msg.Phase = "starting"
        self.progressed_at = time.monotonic()
        self._stop_requested = False
        self._requested_after = {"save": -1, "norms": -1}
        self._trace_requested = False
        self._operational: dict[str, Any] = {}
        self._in_force: tuple[Settings, Settings] | None = None
        """The settings that `in_force` was last given, and its answer."""
        self._buddy_is_behind = False
        self._slots_being_written: set[int] = set()
        self._slots: msg.Slots | None = None
        self._changed = threading.Condition()
        self._suspension_watch: SuspensionWatch | None = None

    @abstractmethod
    def send(self, message: msg.FromRank) -> None:
        """Delivers a message to the agent. Any thread may call it."""

    def receive(self, message: msg.ToRank) -> None:
        """Takes in a message from the agent, and wakes whoever waits for it."""
        with self._changed:
            match message:
                case msg.Assignment():
                    self.intervals = message.config.intervals
                    # The snapshot that the rank resumes from may have a new buddy to reach.
                    self._buddy_is_behind = message.config.memory_step is not None
                    self._operational = message.config.operational
                    self.assignment = message
                case msg.Slots():
                    self._slots_being_written = set(message.writing)
                    self._slots = message
                case msg.Copied():
                    self._buddy_is_behind = False
                case msg.Written():
                    self._slots_being_written.discard(message.slot)
                case msg.SetIntervals():
                    self.intervals = message.intervals
                case msg.SetOperational():
                    self._operational, self._in_force = message.values, None
                case msg.TraceStep():
                    self._trace_requested |= self.assignment.rank in message.ranks
                case msg.Stop():
                    self.request_stop()
                case msg.Requested():
                    earlier = self._requested_after[message.what]
                    self._requested_after[message.what] = max(earlier, message.after)
            self._changed.notify_all()

    def enter(self, phase: msg.Phase) -> None:
        """Notes what the rank does next. That counts as progress for the watchdog."""
        self.progressed_at = time.monotonic()
        self.phase = phase

    def record(
        self,
        event: ev.Starting | ev.Restored | ev.Step | ev.Evaluated | ev.Checked,
        seconds_ago: float = 0.0,
    ) -> None:
        """Sends an event that all ranks know to the journal. Every rank calls it.

        One rank on each node sends it, so that no node's death leaves a gap.
        """
        if self.local_rank == 0:
            if self._suspension_watch:
                self._suspension_watch.catch_up()
            self.send(msg.JournalEvent(event, seconds_ago))

    def report_suspensions(self) -> None:
        """From now on, tells the journal's writer whenever this rank has not run for a while."""
        self._suspension_watch = SuspensionWatch(
            lambda seconds: self.send(msg.JournalEvent(ev.Suspended(seconds)))
        )

    def request_stop(self) -> None:
        """Has the ranks save and end after a coming step. A signal handler may call it."""
        self._stop_requested = True

    @property
    def stop_requested(self) -> bool:
        return self._stop_requested

    def is_requested(self, what: Literal["save", "norms"], last_done: int) -> bool:
        """Whether a request for `what` is still open, given the step that it was last done for."""
        return last_done <= self._requested_after[what]

    def take_trace_request(self) -> bool:
        """Whether this rank has been asked to trace a step since this was last called."""
        with self._changed:
            requested, self._trace_requested = self._trace_requested, False
        return requested

    def in_force(self, settings: Settings) -> Settings:
        """Gives the settings with the operational values that this rank was last told.

        Ranks hear of them at different moments. What they must do together goes by `StepFlags`.
        """
        with self._changed:
            if not self._operational:
                return settings
            if self._in_force is None or self._in_force[0] is not settings:
                self._in_force = settings, with_values(settings, self._operational, OPERATIONAL)
            return self._in_force[1]

    def request_slots(self, count: int, size: int) -> msg.Slots:
        """Asks for `count` buffers of shared memory to stage snapshots in, and waits for them."""
        self.send(msg.NeedSlots(count, size))
        self._wait_until(lambda: self._slots is not None)
        assert self._slots is not None
        return self._slots

    def expect_copies(self, slot: int, *, to_buddy: bool, to_disk: bool) -> None:
        """Notes where the snapshot in `slot` is to go. Call it before sending `Staged`."""
        with self._changed:
            if to_buddy:
                self._buddy_is_behind = True
            if to_disk:
                self._slots_being_written.add(slot)

    @property
    def buddy_is_behind(self) -> bool:
        """Whether the last snapshot has yet to reach the buddy."""
        return self._buddy_is_behind

    @property
    def slots_being_written(self) -> frozenset[int]:
        """The slots that are on their way to disk, and so must not be overwritten."""
        with self._changed:
            return frozenset(self._slots_being_written)

    def wait_for_disk(self, timeout: float | None = None) -> None:
        """Waits until no slot is being written, or for `timeout` seconds."""
        self._wait_until(lambda: not self._slots_being_written, timeout)

    def _wait_until(self, condition: Callable[[], bool], timeout: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(condition, timeout)


class DevicePeak(NamedTuple):
    """A device's name and peak FLOP/s, which MFU is measured against, and that figure's source."""

    name: str
    flops: float
    source: str


class Monitor(Protocol):
    """What an `AgentClient` can learn only through torch. train/watch/probe.py provides it."""

    def poll(self) -> float:
        """Catches up with the device, and gives a recent step's time less its waits for others."""

    def answer(self, question: msg.Probe | msg.KeepEvidence) -> msg.ProbeReply | msg.EvidenceKept:
        """Does what the agent asks of a rank that may be hung. It runs in a thread of its own."""

    def next_step(self) -> None:
        """Notes that a user's script has ended one step and begins the next."""

    def device_peak(self) -> DevicePeak:
        """Describes the device that a user's script trains on."""


class StateKeeper(Protocol):
    """Restores and saves the state of a user's script. train/script/keeper.py provides it."""

    restored_step: int
    source: Literal["start", "memory", "disk"]
    skips_last_save: bool
    """Whether `finish` has found that the state is no longer that of the last step."""

    def end_step(self, step: int, loss: float | None, metrics: Mapping[str, float]) -> None:
        """Reports the step, and takes a snapshot if one is due. On a stop it does not return."""

    def wait_for_copy(self) -> None:
        """Returns once no snapshot is being copied, so that all of the state may change."""

    def finish(self) -> None:
        """Gives the agent the last step, when the script has ended well."""


class AgentClient(ControlClient):
    """The client of a supervised rank. Its threads keep reporting while the main one is stuck."""

    current: "AgentClient | None" = None
    """This process's client, if the process is supervised."""

    def __init__(self) -> None:
        super().__init__()
        self.monitor: Monitor | None = None
        """It is set once torch is imported and the rank has its assignment."""
        self.keep_state: Callable[..., StateKeeper] | None = None
        """In a script's rank, makes the keeper for `Tracker`, which cannot import torch."""
        self.keeper: StateKeeper | None = None
        self._was_ignoring_sigterm = signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
        self._busy_seconds = 0.0
        self._socket = socket.socket(socket.AF_UNIX)
        # The variable is removed, so that the rank's own children do not take themselves for ranks.
        self._socket.connect("\0" + os.environ.pop(msg.AGENT_SOCKET))
        self._sending = threading.Lock()
        # The signal handler itself writes the stacks, so this works while the GIL is held.
        stacks = linux.memfd_create("stacks")
        faulthandler.register(msg.STACKS_SIGNAL, stacks, all_threads=True)
        self.send(msg.Hello(self.local_rank, stacks))
        threading.Thread(target=self._listen, name="link", daemon=True).start()
        AgentClient.current = self

    def await_assignment(self, store_port: int | None) -> msg.Assignment:
        """Says that the imports are done, waits for a place in an attempt, and starts beating."""
        self.send(msg.ImportsDone(store_port))
        self._wait_until(lambda: hasattr(self, "assignment"))
        if os.environ.pop(msg.HEED_SIGTERM, None):  # its torchrun ignores SIGTERM, as it has so far
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.enter("starting")
        threading.Thread(target=self._send_heartbeats, name="beat", daemon=True).start()
        self.report_suspensions()
        return self.assignment

    def outlive_sigterm(self) -> None:
        """In a Slurm job, whose SIGTERM only warns, has a script's rank wait for `Stop` instead."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        has_no_handler = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if self._was_ignoring_sigterm and has_no_handler and is_main_thread:
            # Unlike SIG_IGN, a handler does not pass on to the programs that the script starts.
            signal.signal(signal.SIGTERM, lambda *_: None)

    def heartbeat(self) -> msg.Heartbeat:
        still_seconds = time.monotonic() - self.progressed_at
        return msg.Heartbeat(self.step, self.phase, still_seconds, self._busy_seconds)

    def send(self, message: msg.FromRank) -> None:
        try:
            with self._sending:
                self._socket.sendall(frame(message))
        except OSError:
            os._exit(1)  # the agent is gone

    def _send_heartbeats(self) -> None:
        while True:
            if self.monitor:
                self._busy_seconds = self.monitor.poll()
            self.send(self.heartbeat())
            time.sleep(HEARTBEAT_SECONDS)

    def _listen(self) -> None:
        """Handles the agent's messages, and ends the process when the connection ends."""
        decoder: msgspec.json.Decoder[msg.ToRank] = msgspec.json.Decoder(msg.ToRank)
        try:
            with self._socket.makefile("rb") as stream:
                while prefix := stream.read(LENGTH.size):
                    message = decoder.decode(stream.read(body_length(prefix)))
                    if isinstance(message, msg.Probe | msg.KeepEvidence):
                        self._answer_in_background(message)
                    elif isinstance(message, msg.SendStacks):
                        self.send(msg.Stacks(read_own_stacks()))
                    else:
                        self.receive(message)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _answer_in_background(self, question: msg.Probe | msg.KeepEvidence) -> None:
        """Uses a thread, because the monitor can block on a GPU that is stuck."""
        try:
            arguments = question, self.monitor
            threading.Thread(target=self._answer, args=arguments, daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread during a script's exit handlers
            self._answer(question, None)

    def _answer(self, question: msg.Probe | msg.KeepEvidence, monitor: Monitor | None) -> None:
        if monitor:
            self.send(monitor.answer(question))
        elif isinstance(question, msg.Probe):
            self.send(msg.ProbeReply(self.heartbeat(), []))
        else:
            self.send(msg.EvidenceKept())
