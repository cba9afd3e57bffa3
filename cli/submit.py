import sys
from typing import Annotated

import typer

from .arguments import Config, Overrides
from .run import split_off_script


def submit(
    config: Config,
    overrides: Overrides = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check, and print the batch script. Needs no Slurm.")
    ] = False,
) -> None:
    """Check a run, freeze its code and settings, and queue it with sbatch. The same resumes.

    After `--`, give SCRIPT [ARG...] or -m MODULE [ARG...] to supervise your own torchrun script.
    """
    import shlex

    from ..launch.slurm import node_history, submitting
    from ..launch.slurm.pending import first_pending_reason
    from ..launch.slurm.queue import jobs_folder
    from ..launch.slurm.submission import Submission
    from ..launch.topology.hostlist import compress
    from ..run.directory import RunDirectory
    from ..run.errors import UserError
    from ..run.settings import load_settings
    from ..run.settings.engine import HOW_TO_INSTALL
    from ..run.settings.kernels import needs_engine, ranks_have

    overrides, script = split_off_script(overrides or [])
    settings = load_settings(config, overrides)
    run = RunDirectory.of(settings)
    notes, problems = submitting.check(settings, script)
    needed = ["torch"]
    if needs_engine(settings) and not script:
        needed.append("transformer_engine")
    if missing := [package for package in needed if not ranks_have(settings, package)]:
        cure = f" {HOW_TO_INSTALL}" if "transformer_engine" in missing else ""
        # slurm.setup may load a module that provides it.
        (notes if settings.slurm.setup else problems).append(
            f"the ranks would run with {sys.executable}, which has no {' and no '.join(missing)} "
            f"here. Set slurm.image, or submit from a full installation.{cure}"
        )
    excluded = node_history.excluded_by_history(settings)
    if excluded.nodes:
        notes.append(f"history excludes {compress(sorted(excluded.nodes))}; see `outlast nodes`")
    for note in notes:
        print(note, file=sys.stderr)
    if dry_run:
        print(Submission.next_of(run).render(settings, script), end="")
    if problems:
        raise UserError("\n".join(problems))
    if not dry_run:
        job = submitting.submit(settings, script, excluded)
        print(f"Submitted job {job}. Its output goes to {jobs_folder(run) / f'{job}.log'}")
        if reason := first_pending_reason(job):
            print(f"It waits: {reason}")
        print(f"Follow it with: outlast status {shlex.quote(str(run.root))} --watch")
