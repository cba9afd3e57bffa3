"""The commands that measure how good a checkpoint is, and record what others have measured."""

import json
import math
import os
import signal
import socket
import sys
import tempfile
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..run.errors import UserError
from ..run.system.logs import log
from ..run.text import plural, printable
from .arguments import AsJson, Overrides, Run
from .output import echo
from .steer import parse_values, request_client
from .weights import CheckpointStep

if TYPE_CHECKING:
    from ..run.directory import RunDirectory
    from ..train.evaluation.job import EvaluationJob


def eval(
    source: Annotated[
        str, typer.Argument(metavar="RUN_OR_CHECKPOINT", help="A run, or a checkpoint's folder.")
    ],
    overrides: Overrides = None,
    step: CheckpointStep = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH...", help="Prepared data, in place of what is held out."),
    ] = None,
    share_gpus: Annotated[
        bool, typer.Option("--share-gpus", help="Use GPUs that other processes are on, too.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Measure a checkpoint's loss on every token of held-out text, in any layout."""
    from ..launch.slurm.step_nodes import step_nodes
    from ..run.evaluation.layout import check_overrides, evaluation_settings, rounds_weights
    from ..run.evaluation.sets import given_sets, run_sets
    from ..run.saving.locating import open_checkpoint

    paths, settings_given = _paths_and_overrides(data or [], overrides or [])
    check_overrides(values := parse_values(settings_given))
    nodes = step_nodes()
    # So that scancel, like Ctrl-C, ends the hold on the checkpoint.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="outlast-eval-") as folder,
        open_checkpoint(source, step) as checkpoint,
    ):
        trained, scratch = checkpoint.settings, Path(folder)
        sets = given_sets(paths, trained, scratch) if paths else run_sets(checkpoint, scratch)
        use_gpus = values.get("train.device", trained.train.device) != "cpu"
        if use_gpus and not share_gpus:
            hide_busy_gpus(is_alone=not nodes or nodes.nodes == 1)

        from ..train.evaluation.job import EvaluationJob
        from ..train.evaluation.launching import Place, RankFailed, inspect_machine, run_ranks

        place = Place(nodes.node, nodes.nodes, nodes.address) if nodes else Place()
        machine = inspect_machine(place.nodes, use_gpus)
        settings, device = evaluation_settings(trained, values, machine, scratch)
        rounded = rounds_weights(trained, values)
        job = EvaluationJob(checkpoint.step, checkpoint.weights, sets, settings, device, rounded)
        if place.node == 0:
            print(_describe(job), file=sys.stderr, flush=True)
        try:
            losses = run_ranks(job, place)
        except RankFailed as error:
            log.error(error)
            raise typer.Exit(1) from None
    if place.node == 0:
        _show_losses(job, losses, as_json)


def hide_busy_gpus(is_alone: bool) -> None:
    """Keeps CUDA off the GPUs that are in use, since a run on them could go out of memory.

    Nodes that evaluate together need the same number of GPUs, so only a lone one does with fewer.
    """
    from ..launch.health.gpus import busy_gpus, visible_gpus

    if not (busy := busy_gpus()):
        return
    idle = [gpu.uuid for gpu in visible_gpus() if gpu not in busy]
    numbers = ", ".join(str(gpu.index) for gpu in busy)
    in_use = f"GPU {numbers} is in use" if len(busy) == 1 else f"GPUs {numbers} are in use"
    if not (idle and is_alone):
        raise UserError(
            f"{in_use} on {socket.gethostname()}, and a run there could go out of memory. Choose "
            "idle ones with CUDA_VISIBLE_DEVICES or srun, or give train.device=cpu or --share-gpus."
        )
    print(f"{in_use}, and left out", file=sys.stderr)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(idle)


def _paths_and_overrides(data: list[str], words: list[str]) -> tuple[list[str], list[str]]:
    """Typer gives an option one value, so the further paths of --data come among the overrides."""
    from ..run.settings import Settings

    def is_override(word: str) -> bool:
        key, equals, _ = word.partition("=")
        return not data or (bool(equals) and key.partition(".")[0] in Settings.model_fields)

    return [*data, *filterfalse(is_override, words)], list(filter(is_override, words))


def _describe(job: "EvaluationJob") -> str:
    from ..run.model.layout import Layout

    settings, tokens = job.settings, sum(each.tokens for each in job.sets)
    where = plural(settings.ranks, "GPU" if job.device == "cuda" else "CPU rank")
    return (
        f"Evaluating step {job.step} on {plural(tokens, 'token')}, in sequences of "
        f"{settings.train.seq_len:,}, in {settings.train.precision} on {where} "
        f"({Layout.of(settings, settings.ranks)})"
    )


def _show_losses(job: "EvaluationJob", losses: dict[str, float], as_json: bool) -> None:
    from ..report.summary.text import table_text

    if as_json:
        finite = {name: loss if math.isfinite(loss) else None for name, loss in losses.items()}
        tokens = {each.name: each.tokens for each in job.sets}
        print(json.dumps({"step": job.step, "losses": finite, "tokens": tokens}))
        return
    rows = [[printable(s.name), f"{losses[s.name]:.6f}", f"{s.tokens:,}"] for s in job.sets]
    print(table_text([[f"step {job.step}", "loss", "tokens"], *rows]))


def score(
    run: Run,
    scores: Annotated[list[str], typer.Argument(metavar="NAME=VALUE...")],
    step: Annotated[int, typer.Option(min=0, max=10**12, help="The checkpoint's step.")],
) -> None:
    """Record a checkpoint's scores, for the report and W&B. A milestone's job calls it."""
    from ..run.control.scoring import ATTEMPT_VARIABLE
    from ..run.directory import RunDirectory
    from ..run.journal.reading import read_state
    from ..run.requests import Score

    directory = RunDirectory.existing(run)
    attempt = os.environ.get(ATTEMPT_VARIABLE, "")
    values = dict(map(_parse_score, scores))
    request = Score(step, values, int(attempt) if attempt.isdecimal() else None)
    reply = request_client(directory).send_scores(request)
    echo(reply.text)
    if reply.done and read_state(directory.journal).ended:
        _publish(directory)


def _parse_score(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name:
            return name, float(value)
    except ValueError:
        pass
    raise UserError(f"{text!r:.120} is not NAME=VALUE with a number, such as hellaswag/acc=0.41")


def _publish(run: "RunDirectory") -> None:
    """Brings W&B up to date for a run that has ended, and so has no publisher of its own."""
    from ..report.publish.destination import wandb_settings
    from ..report.publish.errors import exit_now, without_secrets

    if (chosen := wandb_settings(run)).mode == "disabled":
        return
    try:
        from ..report.publish.client import choose_mode
        from ..report.publish.to_wandb import publish_when_free

        if mode := choose_mode(chosen):
            publish_when_free(run, chosen, mode, lambda where: echo(f"W&B: {where}"))
    except Exception as error:  # wandb's errors share no base class
        problem = without_secrets(str(error) or repr(error))
        log.warning(f"W&B lacks the scores until `outlast publish {run.root}`: {problem}")
        exit_now(0)
