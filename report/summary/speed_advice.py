"""Advises on a step's speed: the part that is furthest above the plan, and what would close it."""

from ...run.journal.parts import COMPUTE, PARTS, Part
from ...run.settings import Settings
from .advice import save_less
from .breakdown_wording import LABELS, seconds, slow_group, slow_rank
from .schema import BreakdownFields, SpeedAdvice

# The least share of a step that a gap must reach to get advice.
_WORTH_MENTIONING = 0.02
# A slow rank or group that loses this share of the largest gap is taken to be its cause.
_EXPLAINS = 0.5
# Ranks differ a little all the time, so one must also be this many times slower than the rest.
_STANDS_OUT = 1.2


def speed_advice(
    breakdown: BreakdownFields, settings: Settings, device: str, has_engine: bool
) -> SpeedAdvice | None:
    """Gives the advice, or None if no gap reaches 2% of the step."""
    gaps = _gaps(breakdown)
    part = max(gaps, key=gaps.__getitem__)
    gap, step = gaps[part], breakdown["step_seconds"]
    # Everyone waits for a slow rank or link, so those waits would otherwise blame the layout.
    if cause := _slow_hardware(breakdown, max(_EXPLAINS * gap, _WORTH_MENTIONING * step)):
        return cause
    if gap < _WORTH_MENTIONING * step:
        return None
    if breakdown["predicted"]:
        found = f"The largest gap to the plan is {LABELS[part]}, {seconds(gap)} s a step."
    else:
        found = f"The largest part beside computing is {LABELS[part]}, {seconds(gap)} s a step."
    remedy = _remedy(part, settings, on_gpu=device != "CPU", has_engine=has_engine)
    return SpeedAdvice(part=part, seconds=gap, share=gap / step, text=f"{found} {remedy}")


def _gaps(breakdown: BreakdownFields) -> dict[Part, float]:
    """Gives each part's excess over the plan. With no plan, all but computing is excess."""
    parts, predicted = breakdown["parts"], breakdown["predicted"]
    if predicted is None:
        return {part: parts[part] for part in PARTS if part not in COMPUTE}
    gaps = {part: parts[part] - predicted[part] for part in PARTS}
    if breakdown["has_user_buffers"]:  # the traffic that was planned for is inside the passes
        unseen = max(-gaps["tensor_parallel"], 0.0)
        passes = predicted["forward"] + predicted["backward"]
        gaps["forward"] -= unseen * predicted["forward"] / passes
        gaps["backward"] -= unseen * predicted["backward"] / passes
    return gaps


def _slow_hardware(breakdown: BreakdownFields, least: float) -> SpeedAdvice | None:
    """Names the rank or the group that loses most time, if that is at least `least` seconds."""
    swap = "If that lasts, replace the node with `outlast swap`."
    suspects = [
        (each["part"], each["seconds"], each["usual_seconds"], f"{slow_rank(each)}. {swap}")
        for each in breakdown["slowest_ranks"]
    ]
    links = "Its members all wait, as with a slow link: test their nodes' network."
    for group in breakdown["slowest_groups"]:
        text = f"{slow_group(group)}. {links if group['rank'] is None else swap}"
        suspects.append((group["part"], group["seconds"], group["usual_seconds"], text))
    found = [
        SpeedAdvice(
            part=part,
            seconds=own - usual,
            share=(own - usual) / breakdown["step_seconds"],
            text=text[0].upper() + text[1:],
        )
        for part, own, usual, text in suspects
        if own - usual >= least and own >= _STANDS_OUT * usual
    ]
    return max(found, key=lambda each: each["seconds"], default=None)


def _remedy(part: Part, settings: Settings, *, on_gpu: bool, has_engine: bool) -> str:
    parallel = settings.parallel
    match part:
        case "data":
            return "Move data.paths to faster storage, or to the nodes' own disks."
        case "forward" | "backward" | "optimizer":
            return _faster_kernels(part, settings, on_gpu and not has_engine)
        case "tensor_parallel":
            return _less_tensor_traffic(settings, has_engine)
        case "context_parallel":
            return f"Lower parallel.context (now {parallel.context}), if memory allows."
        case "data_parallel":
            return _less_data_traffic(settings)
        case "pipeline_parallel" if parallel.virtual_stages > 2:
            return f"Lower parallel.virtual_stages (now {parallel.virtual_stages}), to send less."
        case "pipeline_parallel" if parallel.virtual_stages == 1 and _can_interleave(settings):
            return "Set parallel.virtual_stages=2: only that schedule overlaps its transfers."
        case "pipeline_parallel":
            return f"Lower parallel.pipeline (now {parallel.pipeline}), if memory allows."
        case "bubble":
            return _smaller_bubble(settings)
        case "sync":
            return "It comes once a step, so a larger train.global_batch would make it count less."
        case "saving":
            return save_less(settings)
        case "callbacks" if settings.train.callbacks:
            return "Do less in train.callbacks, and read no tensor's value there."
    return "Raise numerics.norms_every_steps, numerics.matmul_every_steps or train.gc_every_steps."


def _faster_kernels(part: Part, settings: Settings, lacks_engine: bool) -> str:
    train = settings.train
    if lacks_engine and train.precision != "fp32":
        return "Set train.kernels=transformer_engine."
    if train.deterministic:
        return "Set train.deterministic=false."
    if part == "optimizer":
        return "No setting changes its kernels: see which are slow with `outlast profile`."
    return (
        f"Raise train.micro_batch (now {train.micro_batch}) if memory allows, so that each kernel "
        "has more to do. `outlast tune` times that and the other choices."
    )


def _less_tensor_traffic(settings: Settings, has_engine: bool) -> str:
    parallel, per_node = settings.parallel, settings.cluster.ranks_per_node
    if parallel.tensor > per_node:
        return f"Lower parallel.tensor (now {parallel.tensor}) to {per_node}, to stay in a node."
    if has_engine and not parallel.sequence:
        return "Set parallel.sequence=true, without which it cannot be overlapped."
    if has_engine and not parallel.overlap_tensor:
        return "Set parallel.overlap_tensor=true."
    return f"Lower parallel.tensor (now {parallel.tensor}), if memory allows."


def _less_data_traffic(settings: Settings) -> str:
    parallel, train = settings.parallel, settings.train
    if not parallel.overlap_data:
        return "Set parallel.overlap_data=true."
    if train.precision == "fp8" and not parallel.gather_fp8:
        return "Set parallel.gather_fp8=true, which halves the weights that are gathered."
    text = f"Try another parallel.bucket_size (now {parallel.bucket_size:,}) with `outlast tune`."
    if train.gradient_precision == "fp32" and train.precision != "fp32":
        text += " train.gradient_precision=bf16 halves the gradients' traffic, but rounds them."
    return text


def _can_interleave(settings: Settings) -> bool:
    """Whether there are layers for one more virtual stage."""
    parallel = settings.parallel
    return parallel.pipeline * (parallel.virtual_stages + 1) <= settings.model.layers


def _smaller_bubble(settings: Settings) -> str:
    parallel, micro_batch = settings.parallel, settings.train.micro_batch
    if _can_interleave(settings):
        return f"Raise parallel.virtual_stages (now {parallel.virtual_stages})."
    if micro_batch > 1:
        return f"Lower train.micro_batch (now {micro_batch}), so that a step has more of them."
    return f"Lower parallel.pipeline (now {parallel.pipeline}), if memory allows."
