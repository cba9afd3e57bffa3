from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..run.errors import UserError
from .arguments import AsJson

if TYPE_CHECKING:
    from ..launch.health.inspection import Inspection

_LONGEST_BURN_IN = 7 * 86_400


def health(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[health.key=value]...", help="Health settings, as in a run."),
    ] = None,
    dcgm: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Judge saved `dcgmi diag -j` output instead."),
    ] = None,
    burn_in: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Also work the GPUs, and check their answers."),
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="How many GPUs there should be.")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Also fail a node that a run would swap out.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check this node. Exits with 1 if it is unhealthy."""
    import signal
    import sys

    import msgspec

    from ..launch.health.inspection import inspect_dcgm_file, inspect_node
    from ..run.settings import load_settings

    if burn_in is not None and not 0 < burn_in <= _LONGEST_BURN_IN:
        raise UserError(f"--burn-in {burn_in:g}: must be above 0 and at most a week. Try 60.")
    if dcgm is not None and (overrides or burn_in or gpus is not None):
        raise UserError("--dcgm judges a file, so it takes no settings, --burn-in or --gpus")
    for override in overrides or []:
        if not override.startswith("health."):
            raise UserError(f"{override}: only health settings apply. Try health.dcgm_level=1.")
    # Unwinding ends a burn-in, which would otherwise hold the GPUs for its whole time.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if dcgm is not None:
        inspection = inspect_dcgm_file(dcgm)
    else:
        inspection = inspect_node(load_settings("toy", overrides or []).health, gpus, burn_in)

    failing = {"exclude", "swap"} if strict else {"exclude"}
    failures = [finding for finding in inspection.findings if finding.severity in failing]
    if as_json:
        bad_gpus = sorted({finding.gpu for finding in failures if finding.gpu is not None})
        verdict = {"healthy": not failures, "gpus": bad_gpus}
        print(msgspec.json.encode(verdict | msgspec.structs.asdict(inspection)).decode())
    else:
        _show(inspection)
        print("unhealthy" if failures else "healthy")
    raise typer.Exit(1 if failures else 0)


def _show(inspection: "Inspection") -> None:
    from ..run.text import plural, printable, si, size

    print(f"checked {printable(inspection.checked)}")
    for result in inspection.burn_in:
        print(
            f"burn-in rank {result.rank}: {plural(result.rounds, 'round')}, "
            f"matmul {si(result.matmul_flops, ' ')}FLOP/s, "
            f"memory {size(result.memory_bytes_per_second)}/s, "
            f"all-reduce {size(result.all_reduce_bytes_per_second)}/s"
        )
    for finding in inspection.findings:
        print(f"{finding.severity:<8} {finding.check}: {printable(finding.message)}")
