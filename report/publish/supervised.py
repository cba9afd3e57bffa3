"""The supervisor's side: starts the publishers, keeps them alive, and never waits for them."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from ...run.directory import RunDirectory
from ...run.journal import events as ev
from ...run.journal.writing import Observer
from ...run.settings import Settings
from ...run.system.logs import log

Target = Literal["wandb", "prometheus"]

_NAMES: dict[Target, str] = {"wandb": "W&B", "prometheus": "Prometheus"}
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 300.0
_POLL_SECONDS = 0.05
_EXIT_SECONDS = 2.0


@dataclass(frozen=True)
class Remark:
    """One line of a publisher's standard output."""

    kind: Literal["where", "problem"]
    text: str


@contextlib.contextmanager
def publishing(settings: Settings) -> Iterator[Observer]:
    """Gives an observer for the journal's events. Nothing starts until it sees `Started`."""
    keepers: list[_Keeper] = []

    def observe(event: ev.AnyEvent) -> None:
        if isinstance(event, ev.Started) and not keepers:
            keepers.extend(_Keeper(target, settings) for target in _targets(settings))

    try:
        yield observe
    finally:
        for keeper in keepers:
            keeper.ending.set()
        with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C only cuts the wait short
            for keeper in keepers:
                keeper.done.wait(drain_seconds(keeper.target, settings))
        for keeper in keepers:
            keeper.out_of_time.set()
            keeper.done.wait(_EXIT_SECONDS)


def drain_seconds(target: Target, settings: Settings) -> float:
    return settings.wandb.drain_seconds if target == "wandb" else _EXIT_SECONDS


def kill_descendants(pid: int) -> None:
    """wandb-core has a session of its own, so no signal to a group reaches it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()


def _targets(settings: Settings) -> Iterator[Target]:
    mode = settings.wandb.mode
    if (os.environ.get("WANDB_MODE") if mode == "auto" else mode) != "disabled":
        yield "wandb"
    if settings.prometheus.port:
        yield "prometheus"


class _Keeper:
    """A thread that runs one publisher again and again, until one has seen the run's end."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self.target, self._settings = target, settings
        self.ending, self.out_of_time, self.done = (threading.Event() for _ in range(3))
        self._root = RunDirectory.of(settings).root
        self._log: Path = self._root / "logs" / f"publisher-{target}.log"
        self._said: set[str] = set()
        threading.Thread(target=self._keep, name=f"publisher-{target}", daemon=True).start()

    def _keep(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        try:
            while True:
                began, last_try = time.monotonic(), self.ending.is_set()
                if self._try_once():
                    return
                if self.out_of_time.is_set() or last_try:
                    break
                if time.monotonic() - began > _LONGEST_PAUSE_SECONDS:
                    pause = _FIRST_PAUSE_SECONDS
                self.ending.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            if self.target == "wandb":
                self._warn("it had not caught up when the run ended")
        finally:
            self.done.set()

    def _try_once(self) -> bool:
        try:
            self._log.parent.mkdir(exist_ok=True)
            with self._log.open("ab") as log:
                # The publisher ends when its standard input does, so also if this process is
                # killed. In a group of its own, the terminal's Ctrl-C does not reach it.
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __package__, self.target, self._root],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    bufsize=0,
                    process_group=0,
                )
        except OSError as error:
            self._warn(f"its publisher could not start: {error}")
            return False
        with process:
            self._attend(process)
        if process.returncode and not self.out_of_time.is_set():
            self._warn(f"its publisher ended with status {process.returncode}")
        return process.returncode == 0

    def _attend(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        listener = threading.Thread(target=self._listen, args=[process.stdout], daemon=True)
        listener.start()
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(self._settings.model_dump_json().encode() + b"\n")
        while process.poll() is None:
            if self.ending.is_set():
                process.stdin.close()
            if self.out_of_time.wait(_POLL_SECONDS):
                kill_descendants(process.pid)
                process.kill()
                process.wait()
        listener.join()

    def _listen(self, lines: Iterator[bytes]) -> None:
        for line in lines:
            with contextlib.suppress(msgspec.MsgspecError):  # cut short by a kill
                remark = msgspec.json.decode(line, type=Remark)
                if remark.kind == "problem":
                    self._warn(remark.text)
                else:
                    self._say_once("where", f"{_NAMES[self.target]}: {remark.text}")

    def _warn(self, problem: str) -> None:
        remedy = f"; `outlast publish {self._root}` catches up" if self.target == "wandb" else ""
        self._say_once(
            "problem",
            f"warning: {_NAMES[self.target]}: {problem.rstrip('.')}. Training is not affected, "
            f"and publishing is retried while it lasts{remedy}. Log: {self._log}",
        )

    def _say_once(self, kind: str, line: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            log.info(line)
