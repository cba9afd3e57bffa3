"""Sends the journal to one W&B run.

wandb buffers its writes, so no record of ours could say what has arrived. Online, the server says
which row it wants next. Offline there is nobody to ask, and the file is written anew.
"""

import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable
from typing import Literal

import msgspec

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.journal.pulse import read_pulse
from ...run.journal.reading import Follower
from ...run.settings.publishing import Wandb
from ...run.system.logs import log
from ..alert import AlertKind
from .client import Mode, choose_mode, project_of, require_login, wandb
from .errors import without_secrets
from .history import AXES, HistoryRow, SummaryTable, WandbHistory
from .lock import PublisherLock, publisher_lock

_POLL_SECONDS = 1.0
_TABLE_SECONDS = 30.0
# Catching up on an old run should wake nobody.
_ALERT_AGE_SECONDS = 3600.0
_LONGEST_TITLE = 63
_LONGEST_TEXT = 4000
_ALERT_LEVELS: dict[AlertKind, str] = {"failed": "ERROR", "finished": "INFO"}
_ROWS_BETWEEN_WAITS = 1000
_RIVAL_SECONDS = 120.0

Announce = Callable[[str], None]
Follow = Literal["nothing", "job", "run"]
"""How long to go on: not at all, until the present job ends, or through requeues too."""


def publish_until(
    ending: threading.Event, run: RunDirectory, settings: Wandb, announce: Announce
) -> None:
    """Publishes for a supervisor until `ending` is set, and gives `announce` the address."""
    if (mode := choose_mode(settings)) is None:
        return
    # The last supervisor's publisher may still be draining, or `outlast publish` be at work.
    lock = publisher_lock(run, mode)
    while lock.rival() or not Follower(run.journal).starts():
        time.sleep(_POLL_SECONDS)
    with lock:
        upload = _Upload(run, settings, mode, lock)
        announce(upload.where)
        while not ending.is_set():
            upload.catch_up()
            ending.wait(_POLL_SECONDS)
        upload.finish(alive=False)


def publish_run(
    run: RunDirectory, settings: Wandb, mode: Mode, follow: Follow, announce: Announce
) -> int | None:
    """Sends W&B what it lacks of a run, and gives the step that the run had reached, if known.

    Unlike `publish_until`, it raises UserError if another publisher is at work.
    """
    lock = publisher_lock(run, mode)
    if rival := lock.rival():
        raise UserError(f"{run.root} is already being published {mode}, by {rival}")
    with lock:
        upload = _Upload(run, settings, mode, lock)
        announce(upload.where)
        while True:
            alive = _is_supervised(run)
            upload.catch_up()
            alive |= _is_supervised(run)  # a requeued job may have begun meanwhile
            waiting = follow == "run" and upload.history.gauges.run.state == "queued"
            if follow == "nothing" or not (alive or waiting):
                break
            time.sleep(_POLL_SECONDS)
        upload.finish(alive)
    return upload.history.gauges.run.known_step


def publish_when_free(run: RunDirectory, settings: Wandb, mode: Mode, announce: Announce) -> None:
    """Publishes once, after a wait for any other publisher, such as an ending job's."""
    deadline = time.monotonic() + _RIVAL_SECONDS
    while publisher_lock(run, mode).rival() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    publish_run(run, settings, mode, "nothing", announce)


def run_id(starts: list[ev.Started]) -> str:
    """Gives the run's id in W&B, which is the same for every publisher on any host.

    A copy of a run's folder gets an id of its own once it has been started there.
    """
    first = next((start for start in reversed(starts) if start.copied), starts[0])
    return hashlib.sha256(msgspec.json.encode([first.supervisor, first.t])).hexdigest()[:16]


def _is_supervised(run: RunDirectory) -> bool:
    pulse = read_pulse(run.journal)
    return pulse is not None and pulse.is_live()


class _Upload:
    """One connection to a W&B run, and how much of the journal it has been sent."""

    def __init__(self, run: RunDirectory, settings: Wandb, mode: Mode, lock: PublisherLock) -> None:
        self.history = WandbHistory()
        self._follower = Follower(run.journal)
        self._lock = lock
        self._tables: dict[str, SummaryTable] = {}
        self._config: dict[str, object] = {}
        self._tables_due = 0.0
        self._wanted = 0
        """The number of the first row that W&B lacks."""
        self._unconfirmed = 0
        """How many rows have been sent since W&B last said that."""
        self._given_up = threading.Event()
        starts = self._follower.starts()
        self._run = self._open(run, settings, mode, starts)
        for section, axis in AXES.items():
            self._run.define_metric(f"{section}/*", step_metric=axis, step_sync=False)
        self.where = (
            f"offline, in {run.root / 'wandb'}; `outlast publish {run.root}` uploads it"
            if mode == "offline"
            else str(self._run.url)
        )

    def _open(
        self, run: RunDirectory, settings: Wandb, mode: Mode, starts: list[ev.Started]
    ) -> wandb.Run:
        identity = "-".join(filter(None, [run_id(starts), settings.id_suffix]))
        folder = run.root / "wandb"
        if mode == "online":
            require_login()
        else:
            for earlier in folder.glob(f"offline-run-*-{identity}*"):
                shutil.rmtree(earlier)
        # Tables are staged here, since a compute node's home folder may be small or read-only.
        staging = folder / f"staging-{mode}"
        shutil.rmtree(staging, ignore_errors=True)
        os.environ["WANDB_DATA_DIR"] = str(staging)
        return wandb.init(
            id=identity,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=run.root,
            project=project_of(settings),
            entity=settings.entity,
            name=settings.name or os.environ.get("WANDB_NAME") or run.root.name,
            config=starts[-1].settings,
            allow_val_change=True,
            settings=wandb.Settings(
                # All of these would describe the publisher, and not the training.
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
                # Otherwise wandb drops all later rows, and says so only in its own log.
                stop_on_fatal_error=True,
                stop_fn=self._given_up.set,
            ),
        )

    def catch_up(self) -> None:
        """Sends whatever the journal has gained."""
        for event in self._follower.news():
            for row in self.history.rows(event):
                if row.number >= self._wanted:
                    self._send(row)
            if isinstance(event, ev.Started):
                self._tables_due = 0.0
                if event == self._follower.starts()[-1]:
                    self._run.config.update(event.settings, allow_val_change=True)  # type: ignore[no-untyped-call]
        if (config := self.history.config()) != self._config:
            self._config = config
            self._tables_due = 0.0
            self._run.config.update(config, allow_val_change=True)  # type: ignore[no-untyped-call]
        if time.monotonic() >= self._tables_due:
            self._send_tables()
        self._check()

    def finish(self, alive: bool) -> None:
        """Sends the rest and closes the W&B run. `alive` says whether a supervisor still runs."""
        self.catch_up()
        self._send_tables()
        run = self.history.gauges.run
        state = run.state if run.ended or alive else "lost"
        self._run.summary["state"] = state
        if state == "queued":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(state in ("failed", "lost", "queued")))
        wandb.teardown()
        if self._given_up.is_set():
            raise ConnectionError("W&B stopped accepting the run's data")

    def _send(self, row: HistoryRow) -> None:
        self._run.log(row.values, step=row.number, commit=True)
        if (alert := row.alert) and time.time() - alert.time < _ALERT_AGE_SECONDS:
            level = _ALERT_LEVELS.get(alert.kind, "WARN")
            self._run.alert(alert.title[:_LONGEST_TITLE], alert.text[:_LONGEST_TEXT], level)
        self._unconfirmed += 1
        # Where a resumed run stands shows only after a first row, which wandb drops if it is old.
        if not self._wanted or self._unconfirmed >= _ROWS_BETWEEN_WAITS:
            self._check()

    def _send_tables(self) -> None:
        """Puts the tables that have changed in the summary, which keeps only the newest."""
        for name, table in self.history.tables().items():
            if table.rows and table != self._tables.get(name):
                try:
                    self._run.summary[name] = wandb.Table(list(table.columns), table.rows)
                except Exception as error:
                    # A table is an artifact, which a server can refuse while it takes curves.
                    problem = without_secrets(str(error))
                    log.warning(f"the {name} table was not sent: {problem}")
                else:
                    self._tables[name] = table
        self._run.summary["state"] = self.history.gauges.run.state
        self._tables_due = time.monotonic() + _TABLE_SECONDS

    def _check(self) -> None:
        """Asks how far W&B has got, and raises if it or the lock has been lost."""
        if self._unconfirmed:
            # A round trip, which also keeps a backlog out of this process's memory.
            try:
                self._wanted = self._run.step
            except Exception as error:
                raise ConnectionError("wandb-core has died or is stuck") from error
            self._unconfirmed = 0
        if self._given_up.is_set():
            raise ConnectionError("W&B stopped accepting the run's data")
        if rival := self._lock.rival():
            raise UserError(f"another publisher has taken over ({rival})")
