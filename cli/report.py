import json
import math
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ..run.errors import UserError
from ..run.text import printable_lines
from .arguments import AsJson, local_path

Price = Annotated[float | None, Option(metavar="DOLLARS", help="Per GPU-hour, to show money too.")]
Html = Annotated[
    Path | None, Option(metavar="FILE", parser=local_path, help="Also write a self-contained page.")
]


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Several are compared.")],
    as_json: AsJson = False,
    html: Html = None,
    steps: Annotated[bool, Option("--steps", help="Print each kept step, as JSON Lines.")] = False,
    price: Price = None,
) -> None:
    """Show where a run's time went: MFU, ETTR, MTTF and incidents."""
    from ..report.figures import figures, step_fields
    from ..report.summary import failed_rehearsal, fold, summary_text, table_text
    from ..report.words import comparison
    from ..run.directory import RunDirectory

    check_price(price)
    if steps and len(runs) > 1:
        raise UserError("--steps takes one run")
    directories = {run: RunDirectory.existing(run) for run in runs}
    ledgers = {run: fold(directory) for run, directory in directories.items()}
    found = {run: figures(ledger, price) for run, ledger in ledgers.items()}
    if html:
        from ..report.page import write_page

        write_page(html, ledgers, found)
    if steps:
        for step in ledgers[runs[0]].kept_steps:
            print(json.dumps(step_fields(step)))
    elif as_json:
        named = [{"run": run, **found[run]} for run in runs]
        print(json.dumps(named if len(runs) > 1 else named[0]))
    elif len(runs) > 1:
        show(table_text(comparison(found)))
    else:
        show(summary_text(ledgers[runs[0]], found[runs[0]]))
    failures = {run: why for run, ledger in ledgers.items() if (why := failed_rehearsal(ledger))}
    if failures and not steps:
        for run, why in failures.items():
            print(printable_lines(f"outlast: {run}: {why}"), file=sys.stderr)
        raise Exit(1)


def check_price(price: float | None) -> None:
    if price is not None and not 0 <= price < math.inf:
        raise UserError(f"--price {price}: should be dollars per GPU-hour, such as 2.5")


def show(text: str) -> None:
    print(printable_lines(text))
