import json
import math
from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from ..run.errors import UserError
from ..run.text import printable
from .arguments import AsJson, Config, Overrides
from .report import check_price


def plan(
    config: Config,
    overrides: Overrides = None,
    gpu: Annotated[
        str, Option(metavar="CARD", help="h100, h200, b200, a100, and some others.")
    ] = "h100",
    gpu_memory: Annotated[
        float | None, Option(metavar="GIB", help="Replaces the card's memory, but not its speed.")
    ] = None,
    price: Annotated[float, Option(metavar="DOLLARS", help="Per GPU-hour.")] = 2.5,
    layouts: Annotated[int, Option(min=1, help="How many layouts to rank.")] = 6,
    as_json: AsJson = False,
) -> None:
    """Work out a run's sizes, memory, time and cost, and rank its layouts, with no GPU."""
    from ..run.data.checks import check_without_data
    from ..run.plan.cards import check_card, find_card
    from ..run.plan.summary import make_plan
    from ..run.plan.text import plan_lines
    from ..run.settings import load_settings
    from ..run.settings.kernels import check_kernels

    card = find_card(gpu)
    check_price(price)
    if gpu_memory is not None:
        if not 0 < gpu_memory < math.inf:
            raise UserError(f"--gpu-memory {gpu_memory}: should be GiB above 0, such as 8")
        card = replace(card, memory_bytes=round(gpu_memory * 2**30))
    settings = load_settings(config, overrides or ())
    check_without_data(settings)
    check_kernels(settings)
    check_card(settings, card)
    made = make_plan(settings, card, price, layouts)
    if as_json:
        print(json.dumps(asdict(made)))
    else:
        print(*map(printable, plan_lines(made, settings)), sep="\n")
