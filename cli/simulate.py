import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from .arguments import AsJson, Config, Overrides
from .report import Html, Price, check_price, show


def simulate(
    config: Config,
    overrides: Overrides = None,
    mttf_days: Annotated[
        float | None, Option(metavar="D", help="Random failures: the job's MTTF.")
    ] = None,
    per_gpus: Annotated[
        int | None, Option(metavar="N", min=1, help="That MTTF is of N GPUs; scale it to the job.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Replay a trace in InfiniteHBD's format.")
    ] = None,
    trace_servers: Annotated[
        int | None, Option(metavar="N", min=1, help="Servers it watched, sound ones included.")
    ] = None,
    days: Annotated[float | None, Option(help="30, or the length of the trace.")] = None,
    costs_from: Annotated[
        str | None, Option(metavar="RUN", help="Use the costs measured in this run.")
    ] = None,
    assume: Annotated[
        list[str] | None, Option(metavar="COST=SECONDS", help="Set one cost; may be repeated.")
    ] = None,
    gpu: Annotated[str, Option(metavar="CARD", help="For the step time, as in `plan`.")] = "h100",
    seed: int = 1,
    price: Price = None,
    html: Html = None,
    as_json: AsJson = False,
) -> None:
    """Replay failures through the real policy, and compare spares and intervals."""
    from ..launch.simulation import study
    from ..launch.simulation.costs import parse_costs
    from ..launch.simulation.measured import measure_costs
    from ..launch.simulation.replay import replay
    from ..report.figures import figures
    from ..report.policies import outcome, recommendations, simulation_text
    from ..report.summary import fold_events
    from ..run.directory import RunDirectory
    from ..run.journal.reading import read_events
    from ..run.plan.cards import find_card

    check_price(price)
    failures = study.Failures(mttf_days, per_gpus, trace, trace_servers, days, seed)
    settings, known = study.load_at_any_size(config, overrides or []), parse_costs(assume or [])
    if costs_from:
        events = read_events(RunDirectory.existing(costs_from).journal)
        known = measure_costs(events, costs_from) | known
    planned = study.plan_study(settings, find_card(gpu), known, failures)

    outcomes = []
    for policy, scenario in planned.scenarios.items():
        ledger = fold_events(replay(scenario))
        intervals = study.first_intervals(scenario)
        outcomes.append(outcome(policy, ledger, intervals, scenario.costs.step))
        if policy == study.AS_CONFIGURED:
            configured = ledger
    found = {
        **figures(configured, price),
        "assumptions": planned.assumptions,
        "policies": list(map(asdict, outcomes)),
        "recommendations": recommendations(outcomes, study.PACED),
    }
    if html:
        from ..report.page import write_page

        name = f"{config}, simulated"
        write_page(html, {name: configured}, {name: found})
    if as_json:
        print(json.dumps(found))
    else:
        show(simulation_text(found))
