"""The commands for the time before a run: planning it, and preparing its data and nodes."""

import json
import math
import re
import time
from dataclasses import asdict, replace
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ..run.errors import UserError
from ..run.text import duration, plural, printable
from .arguments import AsJson, Config, Html, Overrides, Price, check_price, local_path
from .output import echo, without_megatrons_warnings

if TYPE_CHECKING:
    from ..train.prepare.job import PrepareJob, PrepareResult

RatesFrom = Annotated[
    str | None,
    typer.Option(metavar="PATH", help="Take step times from a run, or from `outlast tune`."),
]


def plan(
    config: Config,
    overrides: Overrides = None,
    gpu: Annotated[
        str | None,
        typer.Option(metavar="CARD", help="h100 (the default), h200, b200, a100, and some others."),
    ] = None,
    gpu_memory: Annotated[
        float | None,
        typer.Option(metavar="GIB", help="Replaces the card's memory, but not its speed."),
    ] = None,
    price: Annotated[float, typer.Option(metavar="DOLLARS", help="Per GPU-hour.")] = 2.5,
    layouts: Annotated[int, typer.Option(min=1, help="How many layouts to rank.")] = 6,
    rates_from: RatesFrom = None,
    as_json: AsJson = False,
) -> None:
    """Work out a run's sizes, memory, time and cost, and rank its layouts, with no GPU."""
    from ..run.data.checks import check_without_data
    from ..run.plan.cards import check_card
    from ..run.plan.measured import choose_card
    from ..run.plan.summary import make_plan, own_part
    from ..run.plan.text import plan_lines
    from ..run.pretrained.resolving import resolve_settings
    from ..run.settings.kernels import check_kernels
    from ..run.tuning.rates import read_measured

    check_price(price)
    settings = own_part(resolve_settings(config, overrides or ()))
    measured = read_measured(rates_from, settings) if rates_from else None
    card = choose_card(gpu, measured)
    if gpu_memory is not None:
        if not 0 < gpu_memory < math.inf:
            raise UserError(f"--gpu-memory {gpu_memory}: should be GiB above 0, such as 8")
        card = replace(card, memory_bytes=round(gpu_memory * 2**30))
    check_without_data(settings)
    check_kernels(settings)
    check_card(settings, card)
    made = make_plan(settings, card, price, layouts, measured)
    if as_json:
        print(json.dumps(asdict(made)))
    else:
        print(*map(printable, plan_lines(made, settings)), sep="\n")


def simulate(
    config: Config,
    overrides: Overrides = None,
    mttf_days: Annotated[
        float | None, typer.Option(metavar="D", help="Random failures: the job's MTTF.")
    ] = None,
    per_gpus: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="That MTTF is of N GPUs; scale it to the job."),
    ] = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replay a trace in InfiniteHBD's format.")
    ] = None,
    trace_servers: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Servers it watched, sound ones included."),
    ] = None,
    days: Annotated[float | None, typer.Option(help="30, or the length of the trace.")] = None,
    costs_from: Annotated[
        str | None, typer.Option(metavar="RUN", help="Use the costs measured in this run.")
    ] = None,
    assume: Annotated[
        list[str] | None,
        typer.Option(metavar="COST=SECONDS", help="Set one cost; may be repeated."),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="CARD", help="For the step time, as in `plan`.")
    ] = None,
    rates_from: RatesFrom = None,
    seed: int = 1,
    price: Price = None,
    html: Html = None,
    as_json: AsJson = False,
) -> None:
    """Replay failures through the real policy, and compare spares and intervals."""
    from ..launch.simulation import study
    from ..launch.simulation.costs import measure_costs, parse_costs, step_costs
    from ..launch.simulation.replay import replay
    from ..report.ledger import Ledger
    from ..report.summary.figures import build_report
    from ..report.summary.policies import policy_result, recommendations, simulation_text
    from ..report.summary.schema import SimulationReport
    from ..run.directory import RunDirectory
    from ..run.journal.reading import read_events
    from ..run.plan.measured import choose_card
    from ..run.tuning.rates import read_measured

    check_price(price)
    failures = study.Failures(mttf_days, per_gpus, trace, trace_servers, days, seed)
    settings = study.load_at_any_size(config, overrides or [])
    known = parse_costs(assume or [])
    measured = read_measured(rates_from, settings) if rates_from else None
    if measured:
        known = step_costs(settings, measured) | known
    if costs_from:
        events = read_events(RunDirectory.existing(costs_from).journal)
        known = measure_costs(events, costs_from) | known
    planned = study.plan_study(settings, choose_card(gpu, measured), known, failures, measured)

    outcomes = []
    for policy, scenario in planned.scenarios.items():
        ledger = Ledger.of(replay(scenario), with_coverage=False)
        intervals = study.first_intervals(scenario)
        outcomes.append(policy_result(policy, ledger, intervals))
        if policy == study.AS_CONFIGURED:
            configured = ledger
    found: SimulationReport = {
        **build_report(configured, price),
        "assumptions": planned.assumptions,
        "policies": outcomes,
        "recommendations": recommendations(outcomes, study.PACED),
    }
    if html:
        from ..report.page import write_page

        name = f"{config}, simulated"
        write_page(html, {name: configured}, {name: found})
    if as_json:
        print(json.dumps(found))
    else:
        echo(simulation_text(found))


def prepare(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="JSON Lines, Parquet or text; folders and globs."),
    ],
    tokenizer: Annotated[
        str, typer.Option(metavar="NAME_OR_PATH", help="A Hugging Face tokenizer, or `bytes`.")
    ],
    output: Annotated[
        str, typer.Option(metavar="PREFIX", help="Writes PREFIX.bin and PREFIX.idx.")
    ],
    text_key: Annotated[str, typer.Option(help="The key or column that holds the text.")] = "text",
    text_unit: Annotated[
        Literal["file", "paragraph", "line"], typer.Option(help="What a document is in plain text.")
    ] = "file",
    format: Annotated[
        Literal["jsonl", "parquet", "text"] | None,
        typer.Option(help="Unless set, told by the name."),
    ] = None,
    end_of_text: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", help="Ends each document. Unless set, the eos_token."),
    ] = None,
    bos: Annotated[
        bool | None,
        typer.Option(help="Begin each document with BOS. Unless set, if the tokenizer adds one."),
    ] = None,
    parse_special_tokens: Annotated[
        bool,
        typer.Option(
            "--parse-special-tokens", help="Turn markers in the text into special tokens."
        ),
    ] = False,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Count bad records, and go on.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a finished output.")
    ] = False,
    part: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Do only share I of N, from 0, as in a job array."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Cores to use. Unless set, all.")
    ] = None,
) -> None:
    """Tokenise documents into Megatron's indexed format. The same command resumes."""
    from ..run.data import load_tokenizer
    from ..run.data.boundaries import describe_begin
    from ..run.data.shard import part_prefix
    from ..train.prepare.inputs import find_files, share_out
    from ..train.prepare.job import PrepareJob, check_other_parts
    from ..train.prepare.readers import ReadOptions

    started = time.monotonic()
    paths = find_files(files)
    prefix = _output_prefix(output)
    loaded = load_tokenizer(
        tokenizer, end_of_text, bos=bos, parse_special_tokens=parse_special_tokens
    )
    if part is not None:
        number, parts = _parse_part(part, len(paths))
        if not overwrite:
            check_other_parts(prefix, number, parts, loaded.vocabulary)
        paths = share_out(paths, parts)[number]
        prefix = part_prefix(prefix, number, parts)
    reading = ReadOptions(text_key, format, text_unit)
    by_default = bos is None and not parse_special_tokens
    job = PrepareJob(paths, prefix, loaded, reading, skip_bad, overwrite, workers, by_default)
    outcome = _run_with_progress(job)

    note = outcome.note
    if outcome.empty:
        print(f"Left out {plural(outcome.empty, 'empty document')}.")
    if note.skipped:
        print(f"Skipped {plural(note.skipped, 'bad record')}.", *outcome.problems, sep="\n  ")
    took = "already prepared" if outcome.was_done else f"in {duration(time.monotonic() - started)}"
    print(
        f"{prefix}.bin and .idx: {plural(note.documents, 'document')} and "
        f"{plural(note.tokens, 'token')} from {plural(len(paths), 'file')}, {took}. "
        f"Each document begins with {describe_begin(note.tokenizer.begin_of_text)} and ends "
        f"with token {note.tokenizer.end_of_text}."
    )
    if note.tokenizer.rules != loaded.vocabulary.rules:
        print(
            "An earlier version prepared it, which added no BOS and turned markers in the text "
            "into special tokens. It trains as it did. Add --overwrite to prepare it anew."
        )


def _output_prefix(output: str) -> str:
    """Gives the path of --output, less any .bin or .idx."""
    local_path(output)  # refuses a URL
    path = Path(re.sub(r"\.(bin|idx)$", "", output)).expanduser()
    if output.endswith("/") or path.name in ("", ".."):
        raise UserError(f"--output {output} is a folder. Add a name, as in {path / 'corpus'}.")
    return str(path)


def _parse_part(part: str, files: int) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", part)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--part {part}: should be I/N with I below N, such as 0/8 up to 7/8")
    if int(match[2]) > files:
        raise UserError(f"--part {part}: {plural(files, 'file')} cannot make {match[2]} parts")
    return int(match[1]), int(match[2])


def _run_with_progress(job: "PrepareJob") -> "PrepareResult":
    """Runs the job, showing a bar on a terminal, and in a log a line now and then."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    console = Console(stderr=True)
    total = sum(file.stat().st_size for file in job.files)
    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    logged_at = time.monotonic()

    def report(done: int) -> None:
        nonlocal logged_at
        bar.update(task, completed=done)
        if bar.disable and time.monotonic() - logged_at > 30:
            logged_at = time.monotonic()
            console.print(f"Tokenising: {done / total:.0%}")

    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Tokenising", total=total)
        return job.run(report)


def index(config: Config, overrides: Overrides = None) -> None:
    """Build the data's indexes ahead of the job. Needs no GPU."""
    from ..run.data import check_data
    from ..run.directory import RunDirectory
    from ..run.journal.reading import read_state
    from ..run.pretrained.resolving import resolve_settings
    from ..run.schedule import TrainingSchedule
    from ..run.schedule.data import data_ahead

    settings = resolve_settings(config, overrides or ())
    state = read_state(RunDirectory.of(settings).journal)
    schedule = TrainingSchedule.of(settings, state)
    record = data_ahead(settings, state)
    check_data(settings, record)

    with without_megatrons_warnings():
        from ..train.data.stream import Stream

    stream = Stream(schedule, lambda line: print(line, flush=True), record.with_checksums(settings))
    for name, epochs in stream.epochs().items():
        print(f"{name}: {epochs:,.2f} epochs")
    print(f"The indexes are ready for {plural(schedule.position(schedule.last_step), 'sample')}.")


def burn_in(
    config: Config,
    overrides: Overrides = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, max=604_800, help="How long the GPUs are worked.")
    ] = 600,
) -> None:
    """Work the GPUs of every node in this Slurm job, and exclude the nodes that fail.

    The run's settings give the image, the health checks and the history's folder.
    """
    from ..launch.slurm.burn_in import at_fault, burn_in_job, exclude
    from ..run.pretrained.resolving import resolve_settings

    settings = resolve_settings(config, overrides or [])
    outcomes = burn_in_job(settings, seconds)
    faulty = at_fault(outcomes)
    for node, outcome in outcomes.items():
        found = "; ".join(finding.message for finding in outcome.failures)
        if outcome.problem:
            echo(f"{node}: not checked: {outcome.problem}")
        elif node in faulty:
            exclude(settings, node, faulty[node], outcome.gpu_uuids)
            echo(f"{node}: excluded: {found}")
        elif found:
            echo(f"{node}: not excluded, since nothing singles it out: {found}")
        else:
            echo(f"{node}: healthy")
    if any(each.problem or each.failures for each in outcomes.values()):
        raise typer.Exit(1)


def path(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="Such as slurm/burn-in.sbatch, or examples."),
    ] = None,
) -> None:
    """Print where an installed batch script, recipe or example is. With no name, list them."""
    files = {}
    for folder, pattern in [("slurm", "*.sbatch"), ("configs", "*.yaml"), ("examples", "[!_]*")]:
        files[folder] = place = Path(str(resources.files(f"outlast.{folder}")))
        files |= {f"{folder}/{file.name}": file for file in sorted(place.glob(pattern))}
    if name is None:
        print(*files, sep="\n")
    elif name in files:
        print(files[name])
    else:
        raise UserError(f"{name!r} is not installed with Outlast. These are: {', '.join(files)}.")
