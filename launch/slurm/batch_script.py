"""From settings to sbatch's options, and to the script that all of a run's jobs share."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from ...run.errors import UserError
from ...run.settings import Settings
from .node_range import NodeRange

SUBMISSION = "OUTLAST_SUBMISSION"

_ON_EXIT = """\
# Tells the journal of a failure: with the frozen code, or else with the installed.
outlast_first_path=${{PYTHONPATH:-}}
outlast_exit() {{
    local status=$? last path
    set +eu
    ((status)) || exit 0
    last=$(tail -n 1 {jobs}/"$SLURM_JOB_ID.log" | head -c 2000)
    for path in {code}${{outlast_first_path:+:$outlast_first_path}} "$outlast_first_path"; do
        OUTLAST_SUBMISSION={folder} OUTLAST_LAST_LINE=$last PYTHONPATH=$path \\
            {python} -P -m outlast.launch.slurm.ending {folder} "$1" $status && break
    done
    exit $status
}}"""


def log_pattern(folder: Path, name: str) -> str:
    """Slurm fills in `name`, and must leave the folder as it is."""
    if "\\" in str(folder) or not str(folder).isprintable():
        raise UserError(f"{str(folder)!r}: Slurm cannot log to such a path. Try another run.dir.")
    return f"{str(folder).replace('%', '%%')}/{name}"


def sbatch_options(settings: Settings, logs: Path) -> list[str]:
    slurm, cluster = settings.slurm, settings.cluster
    values = {
        "job-name": re.sub(r"[^\w.-]", "_", Path(settings.run.dir).name),
        # A range, or a cluster with no node to spare would never run the job.
        "nodes": NodeRange.of(settings),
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
    options += ["--no-kill", "--requeue", *(["--exclusive", "--mem=0"] if slurm.exclusive else [])]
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
    """`folder` holds the frozen code and settings. Only `slurm.setup` is run as shell."""
    code = folder / "code"
    command = [code / "outlast/slurm/train.sbatch", folder / "settings.yaml"]
    setup = settings.slurm.setup
    named = {"folder": folder, "code": code, "jobs": folder.parent, "python": _python(settings)}
    quoted = {name: shlex.quote(str(path)) for name, path in named.items()}
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_directive(option)}" for option in options),
        "",
        _ON_EXIT.format(**quoted),
        "set -e",
        *(["", "trap 'outlast_exit slurm.setup' EXIT", *setup] if setup else []),
        "",
        "trap 'outlast_exit outlast' EXIT",
        "trap : TERM",
        f"export {SUBMISSION}={shlex.quote(str(folder))}",
        f"export OUTLAST_HOST_PYTHON={quoted['python']}",
        f"export PYTHONPATH={shlex.quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}}",
        f"bash {shlex.join([*map(str, command), *(['--', *script] if script else [])])}",
    ]
    return "\n".join(lines) + "\n"


def resize_script(settings: Settings, folder: Path) -> str:
    """For the job that lowers the size of a waiting one. See resizing.py."""
    command = [_python(settings), "-P", "-m", "outlast.launch.slurm.resizing", str(folder)]
    lines = [
        "#!/bin/bash",
        'outlast_arguments=("$@")',
        "set --",
        # Even after a failure here, the waiting job must be let start, since it reports that.
        "outlast_resize() {",
        f"    export PYTHONPATH={shlex.quote(str(folder / 'code'))}${{PYTHONPATH:+:$PYTHONPATH}}",
        f'    exec {shlex.join(command)} "${{outlast_arguments[@]}}"',
        "}",
        "trap outlast_resize EXIT",
        "set -e",
        *settings.slurm.setup,
    ]
    return "\n".join(lines) + "\n"


def _python(settings: Settings) -> str:
    return settings.slurm.python or sys.executable


def _directive(option: str) -> str:
    """sbatch splits these lines by rules of its own."""
    if not option.isprintable():
        raise UserError(f"{option!r} cannot be given to sbatch: it holds a control character")
    if re.fullmatch(r"[\w%+,./:=@-]+", option):
        return option
    return '"' + re.sub(r'(["\\])', r"\\\1", option) + '"'
