"""Runs the user's own commands, which tell people of incidents. Their failure stops nothing."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ..run.journal import events as ev
from ..run.progress import describe_slowdown, incident_and_action
from ..run.settings import Settings
from ..run.settings.commands import hide_arguments
from ..run.system.commands import run_command
from ..run.system.logs import log

_SECONDS = 30.0


def run_hook(setting: str, command: Sequence[str], *arguments: str) -> str | None:
    """Runs a setting's command, with no shell, and gives a warning if it fails."""
    outcome = run_command([*command, *(text.replace("\0", "") for text in arguments)], _SECONDS)
    if outcome.status == 0:
        return None
    words = hide_arguments(outcome.last_output, command)
    return f"{setting} failed: {words or f'status {outcome.status}'}"


class Notifier:
    """Runs `recovery.notify_command` for incidents, slowdowns and the end, in a thread."""

    def __init__(self, settings: Settings) -> None:
        self._command = settings.recovery.notify_command
        self._run = settings.run.dir
        self._thread = ThreadPoolExecutor(1)

    def observe(self, event: ev.AnyEvent) -> None:
        match event:
            case ev.Incident() if self._command:
                self._thread.submit(self._notify, incident_and_action(event))
            case ev.Slowdown() if self._command:
                self._thread.submit(self._notify, describe_slowdown(event))
            case ev.Ended() if self._command:
                text = f"{event.state}: {event.reason}" if event.reason else event.state
                self._thread.submit(self._notify, text)

    def close(self) -> None:
        """Waits for the notifications that are under way."""
        self._thread.shutdown()

    def _notify(self, text: str) -> None:
        if problem := run_hook("recovery.notify_command", self._command, f"{self._run}: {text}"):
            log.warning(problem)
