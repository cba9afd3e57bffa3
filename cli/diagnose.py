import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..run.errors import UserError
from ..run.text import printable
from .arguments import AsJson

if TYPE_CHECKING:
    from ..launch.diagnosis import Diagnosis

Paths = Annotated[
    list[Path],
    typer.Argument(metavar="PATH...", help="A run's directory, or one job's log files or folders."),
]
_RANKS_SHOWN = 16


def diagnose(paths: Paths, as_json: AsJson = False) -> None:
    """Explain a failure, from a run's directory or from any job's logs."""
    from ..launch import diagnosis
    from ..launch.diagnosis.recorded import last_incident
    from ..run.directory import RunDirectory
    from ..run.journal.reading import epochs, read_events

    journals = [j for path in paths if (j := RunDirectory(path).journal).is_dir() and epochs(j)]
    if journals and len(paths) > 1:
        raise UserError(f"{journals[0].parent} is a run's directory: give it alone, or its logs")
    if journals:
        verdict = last_incident(read_events(journals[0]))
    else:
        clues, warnings = diagnosis.read_logs(paths)
        for warning in warnings:
            print(f"outlast: {warning}", file=sys.stderr)
        verdict = diagnosis.diagnose(clues)
    print(json.dumps(asdict(verdict), indent=2) if as_json else _as_text(verdict))


def _as_text(verdict: "Diagnosis") -> str:
    collateral = ", ".join(map(str, verdict.collateral[:_RANKS_SHOWN]))
    if len(verdict.collateral) > _RANKS_SHOWN:
        collateral += f" and {len(verdict.collateral) - _RANKS_SHOWN} more"
    rows = {
        "Cause": verdict.cause if verdict.known else f"{verdict.cause} (unexplained)",
        "Started by": "no single rank" if verdict.rank is None else f"rank {verdict.rank}",
        "Collateral": collateral,
        "Exclude": ",".join(verdict.nodes) or "no node",
        "Advice": verdict.advice,
        "Verify": verdict.verify,
    }
    lines = [f"{name:<12}{value}" for name, value in rows.items() if value]
    if verdict.evidence:
        lines += ["Evidence", *(f"  {line}" for line in verdict.evidence)]
    return "\n".join(printable(part) for line in lines for part in line.splitlines())
