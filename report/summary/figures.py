"""Works out a run's figures from its ledger."""

import msgspec
from pydantic import ValidationError

from ...run.errors import UserError
from ...run.journal import events as ev
from ...run.journal.speed import Speed
from ...run.model.arithmetic import attention_flops_per_token
from ...run.model.layout import Layout
from ...run.plan.stage import Stage
from ...run.schedule.in_force import settings_in_force
from ...run.settings import Settings
from ...run.settings.stored import upgraded
from ..ledger import Ledger
from ..ledger.interruptions import Interruption
from ..ledger.recovered_losses import RecoveryCheck
from ..ledger.starts import AttemptStart
from ..ledger.steps import StepRecord, speed_of
from ..ledger.time_account import share
from . import schema
from .advice import best_advice
from .breakdown import breakdown_fields
from .mttf import CONFIDENCE, Mttf, estimate_mttf

PROJECTED_GPUS = (1024, 4096, 16_384)

_DAY = 86_400


def build_report(ledger: Ledger, price: float | None = None) -> schema.Report:
    """Gives all the run's figures. `price` is in dollars per GPU-hour."""
    steps, restored, seconds = ledger.kept_steps, ledger.run.restored, ledger.seconds
    settings = _settings(ledger)
    speed, shrinking = speed_of(steps), ledger.sizes.loss()
    counts_tokens = ledger.run.workload.uses_recipe or (restored and restored.tokens_per_step)
    software = ledger.job_started.software if ledger.job_started else {}
    return {
        "version": schema.VERSION,
        "state": ledger.state,
        "steps": ledger.step,
        "tokens": sum(step.tokens for step in steps) if counts_tokens else None,
        "loss": steps[-1].loss if steps else None,
        "grad_norm": steps[-1].grad_norm if steps else None,
        "lr": steps[-1].lr if steps else None,
        "validation": ledger.validation.curves(),
        "validation_conditions": ledger.validation.conditions(),
        "scores": ledger.scores.curves(),
        "wall_seconds": ledger.wall_seconds,
        "seconds": dict(seconds),
        "stopped_seconds": ledger.time.stopped_seconds,
        "ettr": ledger.ettr,
        "ettr_without_queue": share(seconds["productive"], ledger.wall_seconds - seconds["queued"]),
        "ettr_with_discarded": share(
            seconds["productive"] + seconds["discarded"], ledger.wall_seconds
        ),
        "ettr_is_upper_bound": ledger.is_stepless,
        "goodput": ledger.goodput,
        "goodput_is_estimated": shrinking.is_estimated,
        "shrinking_seconds": shrinking.seconds,
        "step_seconds": speed.step_seconds if speed else None,
        "tokens_per_second": speed.tokens_per_second if speed else None,
        **_mfu_fields(ledger, settings, speed),
        "flops_per_token": (restored.flops_per_token or None) if restored else None,
        "peak_flops": restored.peak_flops if restored else None,
        "peak_source": restored.peak_source if restored else None,
        "ranks": ledger.ranks,
        "device": restored.device if restored else None,
        "devices": list(dict.fromkeys(step.device for step in steps if step.device)),
        "kernels": restored.kernels if restored else None,
        "software": software | (restored.software if restored else {}),
        **cost_fields(ledger, price),
        **_reliability_fields(ledger),
        "incidents": [_incident_fields(each) for each in ledger.interruptions],
        "slowdowns": [slowdown_fields(each) for each in ledger.slowdowns],
        "starts": [_start_fields(each) for each in ledger.starts if each.attempt or each.seconds],
        "recovered_losses": {
            "verdict": ledger.recovered_losses.verdict,
            "recoveries": [recovery_fields(each) for each in ledger.recovered_losses.recoveries],
        },
        **steering_fields(ledger),
        "breakdown": breakdown_fields(ledger.breakdowns),
        "advice": best_advice(ledger, settings),
    }


def _settings(ledger: Ledger) -> Settings | None:
    """Gives the settings in force, or None if they are another release's and do not load."""
    if (started := ledger.job_started) is None:
        return None
    try:
        return settings_in_force(Settings.model_validate(upgraded(started.settings)), ledger.run)
    except (ValidationError, UserError):
        return None


def _mfu_fields(ledger: Ledger, settings: Settings | None, speed: Speed | None) -> schema.MfuFields:
    fields: schema.MfuFields = {
        "mfu": None,
        "mfu_end_to_end": None,
        "mfu_full_attention": None,
        "hfu": None,
        "mfu_convention": None,
    }
    restored, uses_recipe = ledger.run.restored, ledger.run.workload.uses_recipe
    if not (speed and speed.mfu and restored):
        return fields
    possible = ledger.nodes.possible_flops(ledger.wall_seconds, restored.peak_flops)
    fields["mfu"] = speed.mfu
    fields["mfu_end_to_end"] = speed.flops / possible if possible else None
    fields["mfu_convention"] = "causal" if uses_recipe else "the script's own"
    if settings and uses_recipe and (causal := restored.flops_per_token):
        model, whole = settings.model, Stage(settings, Layout(1, 1, 1, 1, 1, 1), 0)
        other_half = attention_flops_per_token(model, settings.train.seq_len)
        executed = (whole.matmul_flops_per_step + whole.attention_flops) / whole.tokens
        fields["mfu_full_attention"] = speed.mfu * (causal + other_half) / causal
        fields["hfu"] = speed.mfu * executed / causal
    return fields


def cost_fields(ledger: Ledger, price: float | None) -> schema.CostFields:
    """Gives the GPU-hours that were paid for, spares included, and how many were productive."""
    paid = ledger.nodes.paid_gpu_seconds(ledger.wall_seconds) / 3600
    if ledger.is_stepless:
        used = ledger.seconds["productive"] * ledger.ranks / 3600
    else:
        used = sum(step.productive * step.constants.ranks for step in ledger.kept_steps) / 3600

    def amounts(per_hour: float) -> schema.Amounts:
        return {
            "paid": paid * per_hour,
            "productive": min(used, paid) * per_hour,
            "lost": max(paid - used, 0.0) * per_hour,
        }

    return {
        "paid_share": share(used, paid),
        "gpu_hours": amounts(1.0),
        "price": price,
        "dollars": None if price is None else amounts(price),
    }


def _reliability_fields(ledger: Ledger) -> schema.ReliabilityFields:
    wall, failures = ledger.wall_seconds, len(ledger.failures)
    exposure = max(wall - ledger.seconds["queued"] - ledger.seconds["down"], 0.0)
    mttf = estimate_mttf(failures, exposure)
    active_seconds = ledger.nodes.active_seconds(wall)
    node_seconds = sum(active_seconds.values()) + ledger.nodes.unnamed_node_seconds(wall)
    projected: list[schema.ProjectedMttf] = []
    if node_seconds and exposure:
        mean_gpus = node_seconds / exposure * ledger.nodes.jobs[-1].ranks_per_node
        projected = [
            {"gpus": gpus, **_mttf_fields(mttf.times(mean_gpus / gpus))} for gpus in PROJECTED_GPUS
        ]
    return {
        "mttf_seconds": {**_mttf_fields(mttf), "confidence": CONFIDENCE},
        "failure_rates": {
            **_failure_rate(failures, node_seconds),
            "node_days": node_seconds / _DAY,
            "by_cause": {
                cause: _failure_rate(count, node_seconds)
                for cause, count in ledger.failures_by_cause().most_common()
            },
            "by_node": {
                node: _failure_rate(count, active_seconds.get(node, 0.0))
                for node, count in ledger.failures_by_node().most_common()
            },
        },
        "projected_mttf_seconds": projected,
    }


def _mttf_fields(mttf: Mttf) -> schema.MttfFields:
    return {"estimate": mttf.estimate, "low": mttf.low, "high": mttf.high}


def _failure_rate(count: int, node_seconds: float) -> schema.FailureRate:
    rate = count * 1000 * _DAY / node_seconds if node_seconds else None
    return {"failures": count, "per_1000_node_days": rate}


def steering_fields(ledger: Ledger) -> schema.SteeringFields:
    """Gives the run's fork, its rewinds, its changes of settings and its restarts with new code."""
    fields: schema.SteeringFields = {
        "forked_from": None,
        "rewinds": [],
        "changes": [],
        "restarts": [],
    }
    for intervention in ledger.interventions:
        match event := intervention.event:
            case ev.Forked():
                fields["forked_from"] = {
                    "step": event.step,
                    "made_at": event.t,
                    "source": event.source,
                    "turns": msgspec.to_builtins(event.edits),
                }
            case ev.Changed():
                fields["changes"].append(
                    {
                        "step": event.step,
                        "made_at": event.t,
                        "values": event.values,
                        "dropped": list(event.dropped.values()),
                        "by": event.by,
                    }
                )
            case ev.Restarted():
                fields["restarts"].append(
                    {
                        "step": event.step,
                        "made_at": event.t,
                        "values": event.values,
                        "software": event.software,
                        "by": event.by,
                    }
                )
            case ev.Rewound(skip=skip):
                fields["rewinds"].append(
                    {
                        "step": event.step,
                        "made_at": event.t,
                        "skipped": [skip.first_step, skip.last_step] if skip else None,
                        "steps_discarded": intervention.steps_discarded,
                        "discarded_seconds": intervention.discarded_seconds,
                        "by": event.by,
                    }
                )
    return fields


def step_fields(step: StepRecord) -> schema.StepFields:
    speed = step.speed
    return {
        "step": step.step,
        "loss": step.loss,
        "grad_norm": step.grad_norm,
        "lr": step.lr,
        "seconds": speed.step_seconds,
        "ended_at": step.ended_at,
        "attempt": step.attempt,
        "tokens_per_second": speed.tokens_per_second,
        "mfu": speed.mfu,
        "device": step.device,
        "metrics": step.metrics,
    }


def slowdown_fields(slowdown: ev.Slowdown) -> schema.SlowdownFields:
    return {
        "step": slowdown.step,
        "step_seconds": slowdown.seconds,
        "best_step_seconds": slowdown.best_seconds,
        "cause": slowdown.cause,
        "node": slowdown.node,
        "evidence": slowdown.evidence,
    }


def recovery_fields(check: RecoveryCheck) -> schema.RecoveryFields:
    mismatch: schema.MismatchFields | None = None
    if wrong := check.mismatch:
        mismatch = {"step": wrong.step, "loss": wrong.loss, "loss_again": wrong.loss_again}
    return {
        "attempt": check.attempt,
        "step": check.step,
        "source": check.source,
        "steps_compared": check.steps_compared,
        "tolerance": check.tolerance,
        "largest_difference": check.largest_difference,
        "mismatch": mismatch,
    }


def _start_fields(start: AttemptStart) -> schema.StartFields:
    return {
        "attempt": start.attempt,
        "after": start.after,
        "source": start.source,
        "seconds": start.seconds,
        "phases": start.phases,
        "stopped_in": start.stopped_in,
    }


def _incident_fields(interruption: Interruption) -> schema.IncidentFields:
    incident = interruption.incident
    is_resolved = interruption.steps_lost is not None
    return {
        "cause": incident.cause,
        "nodes": incident.nodes,
        "rank": incident.rank,
        "step": incident.step,
        "action": incident.action,
        "evidence": incident.evidence,
        "suspect": incident.suspect,
        "collateral": incident.collateral,
        "advice": incident.advice,
        "attempt": incident.attempt,
        "planned": incident.planned,
        "rehearsed": incident.rehearsed,
        "killed_saving": incident.killed_saving,
        "noticed_at": incident.noticed,
        "steps_lost": interruption.steps_lost,
        "downtime_seconds": interruption.downtime_seconds,
        "undetected_seconds": interruption.undetected_seconds,
        "recomputed_seconds": interruption.recomputed_seconds if is_resolved else None,
    }
