"""The settings that hold commands, which are private to the run's owner.

People put tokens and webhooks in commands. So these settings are left out of the journal, and with
that out of everything that is made from it: W&B, the report's page and the alerts.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

COMMANDS = (
    "checkpoint.milestone_command",
    "health.script",
    "recovery.drain_command",
    "recovery.notify_command",
    "slurm.options",
    "slurm.setup",
)

# Shorter words, such as `echo` or `-X`, are too common to hide and too short to be credentials.
_LONG_WORD = re.compile(r"""[^\s'"=]{8,}""")


def may_hold_commands(key: str) -> bool:
    """Whether a refusal must leave out this key's value, since a job's goes into the journal."""
    return any(key in (command, command.partition(".")[0]) for command in COMMANDS)


def without_commands(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a tree of settings without those that hold commands."""
    public = dict(settings)
    for section, values in settings.items():
        if isinstance(values, dict):
            public[section] = {
                name: value for name, value in values.items() if f"{section}.{name}" not in COMMANDS
            }
    return public


def commands_in(settings: Mapping[str, Any]) -> list[str]:
    """Gives the keys in a tree of settings that are set to a command."""
    return [
        f"{section}.{name}"
        for section, values in settings.items()
        if isinstance(values, dict)
        for name, value in values.items()
        if value and f"{section}.{name}" in COMMANDS
    ]


def without_arguments(script: Sequence[str]) -> list[str]:
    """Gives the file, or the `-m` and the module, that a script's command line begins with."""
    is_module = list(script[:1]) == ["-m"]
    return list(script[:2] if is_module else script[:1])


def hide_arguments(output: str, command: Sequence[str]) -> str:
    """Stars out a command's arguments in its output, since errors often repeat them."""
    words = {word for argument in command[1:] for word in _LONG_WORD.findall(argument)}
    for word in sorted(words, key=len, reverse=True):
        output = output.replace(word, "***")
    return output
