"""Settings as dotted keys, and the ones that may change in the middle of a run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from ..errors import UserError
from ..settings import Settings
from ..settings.explain import explain_invalid, show
from ..settings.length import superseded
from ..settings.rules import exceeded_ceilings

# The keys that decide the learning rate at each step.
SCHEDULE = (
    "optimizer.lr",
    "optimizer.final_lr_fraction",
    "optimizer.schedule",
    "optimizer.schedule_steps",
    "optimizer.warmup_steps",
    "optimizer.decay_fraction",
    "train.steps",
    "train.tokens",
)
# Teammates may ask for these, so none may name a command or a place to write.
CHANGEABLE = (
    *SCHEDULE,
    "optimizer.weight_decay",
    "optimizer.clip",
    "optimizer.beta1",
    "optimizer.beta2",
    "optimizer.eps",
    "train.z_loss",
    "train.global_batch",
    "train.batch_ramp",
    "data.paths",
    "numerics.norms_every_steps",
)
# Ranks are built for one value of each, so only a fork changes these: a long-context stage.
CONTEXT = ("train.seq_len", "model.rope_theta", "model.rope_scaling", "train.mask_documents")
# These say how a run is watched and saved, and never what it trains. They change at once, and not
# from a step on. The same holds for them: none may name a command or a place to write.
OPERATIONAL = (
    "checkpoint.every_steps",
    "checkpoint.memory_every_steps",
    "checkpoint.keep",
    "checkpoint.keep_every_steps",
    "checkpoint.keep_steps",
    "checkpoint.milestone_every_steps",
    "data.validate_every_steps",
    "data.validation_sequences",
    "numerics.on_nan",
    "numerics.spike_ratio",
    "numerics.divergence_steps",
    "numerics.replay_every_steps",
    "numerics.matmul_every_steps",
    "profile.steps",
    "profile.ranks",
    "watchdog.hang_seconds",
    "watchdog.startup_seconds",
    "watchdog.node_seconds",
    "watchdog.storage_seconds",
    "watchdog.straggler_ratio",
    "watchdog.straggler_seconds",
    "watchdog.slowdown_ratio",
)


def dotted(settings: Settings) -> dict[str, Any]:
    """Gives every setting by its dotted key, with the values as JSON has them."""
    return dict(flatten(settings.model_dump(mode="json")))


def context_of(settings: Settings) -> dict[str, Any]:
    """Gives the sequence length, RoPE and masking by dotted key, as `dotted` does."""
    model, train = settings.model, settings.train
    scaling = model.rope_scaling and model.rope_scaling.model_dump()
    values = train.seq_len, model.rope_theta, scaling, train.mask_documents
    return dict(zip(CONTEXT, values, strict=True))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and key not in ("data.paths", "model.rope_scaling"):
            yield from flatten(value, f"{key}.")
        else:
            yield key, value


def with_values(
    settings: Settings, values: Mapping[str, Any], allowed: Sequence[str] = CHANGEABLE
) -> Settings:
    """Gives the settings with these dotted values, or raises UserError for one that is refused."""
    tree = settings.model_dump(mode="json")
    for key, value in (dict.fromkeys(superseded(values, "train.")) | dict(values)).items():
        if key not in allowed and key.startswith(CONTEXT):
            raise UserError(f"{show(key)} cannot be changed within a run. `outlast fork` takes it.")
        if key not in allowed:
            raise UserError(f"{show(key)} cannot be changed like this. {_what_can_be(key)}")
        section, name = key.split(".")
        tree[section][name] = value
    try:
        changed = Settings.model_validate(tree)
    except ValidationError as error:
        raise UserError(explain_invalid(error)) from None
    if problems := exceeded_ceilings(changed):
        raise UserError("\n".join(problems))
    return changed


def _what_can_be(key: str) -> str:
    """Names the key that was meant, if its section was left out, or else every key."""
    for known in (*CHANGEABLE, *OPERATIONAL):
        if known.endswith(f".{key}"):
            return f"Did you mean {known}?"
    return (
        f"These can be, from a step on: {', '.join(CHANGEABLE)}. "
        f"These can be, at once: {', '.join(OPERATIONAL)}. "
        "For the layout, use `outlast restart`, and for the cluster, `outlast submit`."
    )
