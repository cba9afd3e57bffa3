"""What can be known of a run's callbacks with no torch, before any rank starts."""

from collections.abc import Sequence

from .errors import UserError
from .settings import Settings
from .settings.callbacks import enabled_by_name
from .user_code.checking import check_class
from .user_code.finding import UsersModules
from .workload import Workload


def check_callbacks(settings: Settings, script: Sequence[str], *, in_job: bool) -> None:
    """Raises UserError if a callback is sure to fail as it is loaded."""
    entries, slurm = enabled_by_name(settings.train.callbacks).values(), settings.slurm
    if entries and not Workload.of(script).uses_recipe:
        raise UserError("train.callbacks is for Outlast's own trainer, and no script would run it")
    runs_here = not (in_job and (slurm.image or slurm.setup or slurm.python))
    for entry in entries:
        check_class(entry.class_path, entry.args, "train.callbacks", runs_here=runs_here)


def users_modules(settings: Settings, script: Sequence[str]) -> UsersModules:
    """Reads the modules that the run's script or callbacks need, as their files are now."""
    entries = enabled_by_name(settings.train.callbacks).values()
    return UsersModules(script, [entry.class_path for entry in entries])
