"""Turns settings into sbatch's options, and into shell scripts from the templates in slurm/."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from ...run.errors import UserError
from ...run.settings import Settings
from ...run.settings.stored import SETTINGS
from ...run.system import linux

SUBMISSION = "OUTLAST_SUBMISSION"
"""Names the submission's folder, in a job that runs a frozen batch script."""

_SETUP_STATUS = "OUTLAST_SETUP_STATUS"


def log_pattern(folder: Path, name: str) -> str:
    """Gives a value for --output, in which Slurm fills in `name` and leaves the folder as it is."""
    if "\\" in str(folder) or not str(folder).isprintable():
        raise UserError(f"{str(folder)!r}: Slurm cannot log to such a path. Try another run.dir.")
    return f"{str(folder).replace('%', '%%')}/{name}"


def sbatch_options(settings: Settings, logs: Path, nodes: str) -> list[str]:
    """Gives a job's options. It logs to the folder `logs`, and `nodes` is a count or a range."""
    slurm = settings.slurm
    cluster = settings.cluster
    values = {
        "job-name": re.sub(r"[^\w.-]", "_", Path(settings.run.dir).name),
        "nodes": nodes,
        # No count of tasks, with which a range of nodes gets only its least.
        "gpus-per-node": None if settings.train.device == "cpu" else cluster.ranks_per_node,
        "account": slurm.account,
        "partition": slurm.partition,
        "qos": slurm.qos,
        "time": slurm.time,
        "time-min": slurm.time_min,
        "mail-user": slurm.mail,
        "mail-type": slurm.mail and "FAIL",
        "chdir": Path.cwd(),
        "output": log_pattern(logs, "%j.log"),
        "open-mode": "append",
    }
    # Without --no-kill, one failed node ends the job. --requeue is for when all fail at once.
    options = [f"--{name}={value}" for name, value in values.items() if value is not None]
    options += ["--no-kill", "--requeue"]
    if slurm.exclusive:
        options += ["--exclusive", "--mem=0"]
    # sbatch refuses two ways to ask for one thing, so the user's way replaces ours.
    names = {option.partition("=")[0] for option in slurm.options}
    if names & {"--gres", "--gpus", "--gpus-per-task", "--gpus-per-socket", "--ntasks-per-gpu"}:
        names.add("--gpus-per-node")
    if names & {"--mem-per-cpu", "--mem-per-gpu"}:
        names.add("--mem")
    return [*(each for each in options if each.partition("=")[0] not in names), *slurm.options]


def batch_script(
    settings: Settings, script: Sequence[str], options: Sequence[str], folder: Path
) -> str:
    """Gives the script that all of a run's jobs share. `folder` is the submission's."""
    command = [str(folder / "code/outlast/slurm/train.sbatch"), str(folder / SETTINGS)]
    if script:
        command += ["--", *script]
    return _render("job.sbatch", options=options, command=command, **_frozen(settings, folder))


def resize_script(settings: Settings, folder: Path) -> str:
    """Gives the script of the job that lowers the size of a waiting one. See resizing.py."""
    return _render("resize.sbatch", **_frozen(settings, folder))


def spare_script(settings: Settings, folder: Path) -> str:
    """Gives the script of a job that lends the run one more node. See spare_jobs.py."""
    return _render("spare.sbatch", **_frozen(settings, folder))


def tuning_script(
    settings: Settings, options: Sequence[str], arguments: Sequence[str], folder: Path
) -> str:
    """Gives the script of a job that runs `outlast tune` with these arguments."""
    return _render("tune.sbatch", options=options, arguments=arguments, **_frozen(settings, folder))


def run_setup(commands: Sequence[str]) -> None:
    """Runs `slurm.setup` in a job whose batch script `outlast submit` did not write.

    It starts this program again from a shell that has run the commands, and returns only in that
    second start. So their variables, limits and umask all hold. The shell reads them from memory,
    since they may hold tokens, and others can read a command line.
    """
    status = os.environ.pop(_SETUP_STATUS, None)
    if status is None and commands:
        descriptor = linux.memfd_create("slurm.setup")
        script = _render("setup.sh", descriptor=descriptor, status=_SETUP_STATUS, setup=commands)
        os.write(descriptor, script.encode())
        os.set_inheritable(descriptor, True)
        sys.stdout.flush()
        again = [sys.executable, *sys.orig_argv[1:]]
        os.execvp("bash", ["bash", f"/proc/self/fd/{descriptor}", *again])
    if status not in (None, "0"):
        raise UserError(f"slurm.setup ended with status {status}")


def _frozen(settings: Settings, folder: Path) -> dict[str, object]:
    """Gives the values with which a template runs a submission's frozen code."""
    python = settings.slurm.python or sys.executable
    return {
        "folder": folder,
        "code": folder / "code",
        "python": python,
        "setup": settings.slurm.setup,
    }


def _render(name: str, **values: object) -> str:
    """Fills in a template from slurm/. The values are only ever text to it, never template code."""
    import jinja2  # here, since every run imports this module and few render anything

    jinja = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    jinja.filters |= {"quote": lambda value: shlex.quote(str(value)), "directive": _directive}
    template = (resources.files("outlast.slurm") / f"{name}.jinja").read_text()
    return jinja.from_string(template).render(values)


def _directive(option: str) -> str:
    """Quotes an option for an #SBATCH line, which sbatch splits by rules of its own."""
    if not option.isprintable():
        raise UserError(f"{option!r} cannot be given to sbatch: it holds a control character")
    if re.fullmatch(r"[\w%+,./:=@-]+", option):
        return option
    return '"' + re.sub(r'(["\\])', r"\\\1", option) + '"'
