"""What a run's ranks execute, and so what Outlast can do for them."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """Outlast's own trainer, or a user's script. This is the one place that tells them apart.

    Code asks for the capability that it depends on, and not which of the two is running.
    """

    command: tuple[str, ...]
    """The script or `-m MODULE` that torchrun starts, with its arguments. Empty for the trainer."""
    uses_recipe: bool
    """The settings give its model, data, layout and last step, and Outlast's trainer runs them."""
    has_snapshots: bool
    """Outlast holds its state, and so saves, restores and rewinds it."""
    stops_between_steps: bool
    """It can be asked to stop at a step boundary. Otherwise it gets SIGTERM, and time to save."""
    always_reports_steps: bool
    """Otherwise it reports them only if it uses `Tracker`, which is known once it has begun."""

    @classmethod
    def of(cls, script: Sequence[str], *, has_state: bool = False) -> "Workload":
        """Gives the workload for what followed `--` on the command line, if anything did.

        Whether a script gives `Tracker` its state is known only once it has run, from the journal.
        """
        if not script:
            return TRAINER
        return cls(
            tuple(script),
            uses_recipe=False,
            has_snapshots=has_state,
            stops_between_steps=has_state,
            always_reports_steps=False,
        )


TRAINER = Workload(
    (), uses_recipe=True, has_snapshots=True, stops_between_steps=True, always_reports_steps=True
)
