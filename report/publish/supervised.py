"""Runs a supervisor's publishers, and restarts those that fail. Training never waits for them."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Literal

from ...run.directory import RunDirectory
from ...run.journal import events as ev
from ...run.journal.writing import Observer
from ...run.settings import Settings
from ...run.system.backoff import Backoff
from ...run.system.logs import log
from .launcher import PublisherMessage, PublisherProcess

_Target = Literal["wandb", "prometheus"]

_NAMES: dict[_Target, str] = {"wandb": "W&B", "prometheus": "Prometheus"}
_BACKOFF = Backoff(first=1.0, longest=300.0)
_POLL_SECONDS = 0.05
_EXIT_SECONDS = 2.0


@contextlib.contextmanager
def publishing(settings: Settings) -> Iterator[Observer]:
    """Gives an observer for the journal's events, which starts the publishers at `Started`.

    Leaving the block gives each publisher a limited time to catch up, and then kills it.
    """
    publishers: list[_SupervisedPublisher] = []

    def observe(event: ev.AnyEvent) -> None:
        if isinstance(event, ev.Started) and not publishers:
            publishers.extend(_SupervisedPublisher(each, settings) for each in _targets(settings))

    try:
        yield observe
    finally:
        for publisher in publishers:
            publisher.ending.set()
        with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C only cuts the wait short
            for publisher in publishers:
                publisher.done.wait(publisher.drain_seconds)
        for publisher in publishers:
            publisher.out_of_time.set()
            publisher.done.wait(_EXIT_SECONDS)


def _targets(settings: Settings) -> Iterator[_Target]:
    mode = settings.wandb.mode
    if (os.environ.get("WANDB_MODE") if mode == "auto" else mode) != "disabled":
        yield "wandb"
    if settings.prometheus.port:
        yield "prometheus"


class _SupervisedPublisher:
    """A thread that starts one publisher again and again, until it has seen the run's end.

    However often that fails, the terminal gets one warning. The rest is in the publisher's log.
    """

    def __init__(self, target: _Target, settings: Settings) -> None:
        self.drain_seconds = settings.wandb.drain_seconds if target == "wandb" else _EXIT_SECONDS
        self.ending = threading.Event()
        self.out_of_time = threading.Event()
        self.done = threading.Event()
        self._target = target
        self._settings = settings.wandb if target == "wandb" else settings.prometheus
        self._run = RunDirectory.of(settings)
        self._log = self._run.root / "logs" / f"publisher-{target}.log"
        self._has_announced = False
        self._has_warned = False
        threading.Thread(target=self._supervise, name=f"publisher-{target}", daemon=True).start()

    def _supervise(self) -> None:
        pauses = iter(_BACKOFF)
        try:
            while True:
                began = time.monotonic()
                is_last_try = self.ending.is_set()
                if self._run_once():
                    return
                if self.out_of_time.is_set() or is_last_try:
                    break
                if time.monotonic() - began > _BACKOFF.longest:  # it had been working
                    pauses = iter(_BACKOFF)
                self.ending.wait(next(pauses))
            if self._target == "wandb":
                self._warn("it had not caught up when the run ended")
        finally:
            self.done.set()

    def _run_once(self) -> bool:
        """Runs a publisher until it exits, and gives whether it succeeded."""
        try:
            self._log.parent.mkdir(exist_ok=True)
            with self._log.open("ab") as log_file:
                process = PublisherProcess(
                    self._target,
                    self._run,
                    self._on_message,
                    drain_seconds=self.drain_seconds,
                    settings=self._settings,
                    log_file=log_file,
                )
        except OSError as error:
            self._warn(f"its publisher could not start: {error}")
            return False
        while (status := process.wait(0)) is None:
            if self.ending.is_set():
                process.ask_to_finish()
            if self.out_of_time.wait(_POLL_SECONDS):
                process.kill()
        if status and not self.out_of_time.is_set():
            self._warn(f"its publisher ended with status {status}")
        return status == 0

    def _on_message(self, message: PublisherMessage) -> None:
        if message.kind == "problem":
            self._warn(message.text)
        elif not self._has_announced:
            self._has_announced = True
            log.info(f"{_NAMES[self._target]}: {message.text}")

    def _warn(self, problem: str) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        remedy = (
            f"; `outlast publish {self._run.root}` catches up" if self._target == "wandb" else ""
        )
        log.warning(
            f"{_NAMES[self._target]}: {problem.rstrip('.')}. Training is not affected, "
            f"and publishing is retried while it lasts{remedy}. Log: {self._log}"
        )
