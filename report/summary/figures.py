"""A run's figures, as the JSON that `outlast report` prints."""

from collections import Counter
from dataclasses import asdict
from typing import Any

import msgspec
from pydantic import ValidationError

from ...run.journal import events as ev
from ...run.journal.speed import Speed
from ...run.model.arithmetic import attention_flops_per_token
from ...run.model.layout import Layout
from ...run.plan.stage import Stage
from ...run.settings import Settings
from ..ledger.interruptions import Interruption
from ..ledger.interventions import Intervention
from ..ledger.ledger import Ledger, share
from ..ledger.starts import AttemptStart
from ..ledger.steps import StepRecord, speed_of
from .advice import best_advice
from .mttf import CONFIDENCE, estimate_mttf

VERSION = 1
PROJECTED_GPUS = (1024, 4096, 16_384)

Report = dict[str, Any]

_THOUSAND_DAYS = 1000 * 86_400
_INCIDENT_FIELDS = (
    "cause nodes rank step action evidence suspect collateral advice attempt planned rehearsed "
    "killed_saving"
)


def build_report(ledger: Ledger, price: float | None = None) -> Report:
    """`price` is in dollars per GPU-hour."""
    steps, setup, seconds = ledger.kept_steps, ledger.setup, ledger.seconds
    settings = _settings(ledger)
    change, speed = best_advice(ledger, settings), speed_of(steps)
    counts_tokens = not (ledger.started and ledger.started.script) or (
        setup and setup.tokens_per_step
    )
    return {
        "version": VERSION,
        "state": ledger.state,
        "steps": ledger.step,
        "tokens": sum(step.tokens for step in steps) if counts_tokens else None,
        "loss": steps[-1].loss if steps else None,
        "wall_seconds": ledger.wall_seconds,
        "seconds": dict(seconds),
        "stopped_seconds": ledger.time.stopped_seconds,
        "ettr": ledger.ettr,
        "ettr_without_queue": share(seconds["productive"], ledger.wall_seconds - seconds["queued"]),
        "ettr_with_discarded": share(
            seconds["productive"] + seconds["discarded"], ledger.wall_seconds
        ),
        "ettr_is_upper_bound": ledger.is_stepless,
        "step_seconds": speed.step_seconds if speed else None,
        "tokens_per_second": speed.tokens_per_second if speed else None,
        **_mfu(ledger, settings, speed),
        "flops_per_token": (setup.flops_per_token or None) if setup else None,
        "peak_flops": setup.peak_flops if setup else None,
        "peak_source": setup.peak_source if setup else None,
        "ranks": ledger.ranks,
        "device": setup.device if setup else None,
        "devices": list(
            dict.fromkeys(step.constants.device for step in steps if step.constants.device)
        ),
        "kernels": setup.kernels if setup else None,
        "software": (ledger.started.software if ledger.started else {})
        | (setup.software if setup else {}),
        **costs(ledger, price),
        **_reliability(ledger),
        "incidents": [_incident_fields(each) for each in ledger.interruptions],
        "starts": [_start_fields(each) for each in ledger.starts if each.attempt or each.seconds],
        "recovered_losses": {
            "verdict": ledger.recovered_losses.verdict,
            "recoveries": list(map(asdict, ledger.recovered_losses.recoveries)),
        },
        **steering(ledger),
        "advice": asdict(change) if change else None,
    }


def step_fields(step: StepRecord) -> Report:
    speed = step.speed
    return {
        "step": step.step,
        "loss": step.loss,
        "seconds": speed.step_seconds,
        "ended_at": step.ended_at,
        "attempt": step.attempt,
        "tokens_per_second": speed.tokens_per_second,
        "mfu": speed.mfu,
        "device": step.device,
    }


def steering(ledger: Ledger) -> Report:
    def listed(kind: type[ev.Event]) -> list[Report]:
        made = (each for each in ledger.interventions if isinstance(each.event, kind))
        return list(map(_intervention_fields, made))

    return {
        "forked_from": next(iter(listed(ev.Forked)), None),
        "rewinds": listed(ev.Rewound),
        "changes": listed(ev.Changed),
    }


def costs(ledger: Ledger, price: float | None) -> Report:
    paid = ledger.nodes.paid_gpu_seconds(ledger.wall_seconds) / 3600
    used = sum(step.productive * step.constants.ranks for step in ledger.kept_steps) / 3600
    if ledger.is_stepless:
        used = ledger.seconds["productive"] * ledger.ranks / 3600
    hours = {"paid": paid, "productive": min(used, paid), "lost": max(paid - used, 0.0)}
    return {
        "paid_share": share(used, paid),
        "gpu_hours": hours,
        "price": price,
        "dollars": None if price is None else {name: hours[name] * price for name in hours},
    }


def _settings(ledger: Ledger) -> Settings | None:
    """None for a journal from a release with other settings, which is still worth a report."""
    try:
        return Settings.model_validate(ledger.started.settings) if ledger.started else None
    except ValidationError:
        return None


def _mfu(ledger: Ledger, settings: Settings | None, speed: Speed | None) -> Report:
    names = ("mfu", "mfu_end_to_end", "mfu_full_attention", "hfu", "mfu_convention")
    found: Report = dict.fromkeys(names)
    if not (speed and speed.mfu and ledger.setup and ledger.started):
        return found
    overall = ledger.nodes.possible_flops(ledger.wall_seconds, ledger.setup.peak_flops)
    found["mfu"], found["mfu_end_to_end"] = speed.mfu, speed.flops / overall if overall else None
    found["mfu_convention"] = "the script's own" if ledger.started.script else "causal"
    if settings and not ledger.started.script and (causal := ledger.setup.flops_per_token):
        model, whole = settings.model, Stage(settings, Layout(1, 1, 1, 1, 1, 1), 0)
        other_half = attention_flops_per_token(model, settings.train.seq_len)
        executed = (whole.matmul_flops_per_step + whole.attention_flops) / whole.tokens
        found["mfu_full_attention"] = found["mfu"] * (causal + other_half) / causal
        found["hfu"] = found["mfu"] * executed / causal
    return found


def failures_by_cause(ledger: Ledger) -> Counter[str]:
    return Counter(each.incident.cause for each in ledger.failures)


def failures_by_node(ledger: Ledger) -> Counter[str]:
    return Counter(node for each in ledger.failures for node in each.blamed_nodes)


def _reliability(ledger: Ledger) -> Report:
    failures = ledger.failures
    exposure = max(ledger.wall_seconds - ledger.seconds["queued"] - ledger.seconds["down"], 0.0)
    mttf = estimate_mttf(len(failures), exposure)
    by_node = ledger.nodes.active_seconds(ledger.wall_seconds)
    node_seconds = sum(by_node.values()) + ledger.nodes.unnamed_node_seconds(ledger.wall_seconds)

    def rate(count: int, seconds: float) -> Report:
        per_thousand = count * _THOUSAND_DAYS / seconds if seconds else None
        return {"failures": count, "per_1000_node_days": per_thousand}

    causes, nodes = failures_by_cause(ledger), failures_by_node(ledger)
    gpus = 0.0
    if node_seconds and exposure:
        gpus = node_seconds / exposure * ledger.nodes.jobs[-1].ranks_per_node
    return {
        "mttf_seconds": {**asdict(mttf), "confidence": CONFIDENCE},
        "failure_rates": {
            **rate(len(failures), node_seconds),
            "node_days": node_seconds / 86_400,
            "by_cause": {cause: rate(n, node_seconds) for cause, n in causes.most_common()},
            "by_node": {node: rate(n, by_node.get(node, 0.0)) for node, n in nodes.most_common()},
        },
        "projected_mttf_seconds": [
            {"gpus": size, **asdict(mttf.times(gpus / size))} for size in PROJECTED_GPUS if gpus
        ],
    }


def _intervention_fields(made: Intervention) -> Report:
    event = made.event
    found: Report = {"step": event.step, "made_at": event.t}
    match event:
        case ev.Forked():
            return found | {"source": event.source, "turns": msgspec.to_builtins(event.edits)}
        case ev.Changed():
            return found | {"values": event.values, "by": event.by}
        case ev.Rewound():
            return found | {
                "skipped": [event.skip.first_step, event.skip.last_step] if event.skip else None,
                "steps_discarded": made.steps_discarded,
                "discarded_seconds": made.discarded_seconds,
                "by": event.by,
            }


def _start_fields(start: AttemptStart) -> Report:
    names = ("attempt", "after", "source", "seconds", "phases", "stopped_in")
    return {name: getattr(start, name) for name in names}


def _incident_fields(interruption: Interruption) -> Report:
    is_known = interruption.steps_lost is not None
    return {
        **{name: getattr(interruption.incident, name) for name in _INCIDENT_FIELDS.split()},
        "noticed_at": interruption.incident.noticed,
        "steps_lost": interruption.steps_lost,
        "downtime_seconds": interruption.downtime_seconds,
        "undetected_seconds": interruption.undetected_seconds,
        "recomputed_seconds": interruption.recomputed_seconds if is_known else None,
    }
