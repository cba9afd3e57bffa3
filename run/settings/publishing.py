"""The `wandb` and `prometheus` sections. Settings are journalled, so neither holds a secret."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from .fields import Positive, PositiveAmount, Section

_NOT_IN_A_PATH = "/\\#?%:"
_LONGEST_NAME = 128


def _part_of_a_path(name: str) -> str:
    if not name or len(name) > _LONGEST_NAME or set(name) & set(_NOT_IN_A_PATH):
        raise ValueError(
            f"should be 1 to {_LONGEST_NAME} characters, none of them {' '.join(_NOT_IN_A_PATH)}"
        )
    return name


WandbName = Annotated[str, AfterValidator(_part_of_a_path)]


class Wandb(Section):
    """Where and whether the run is published to Weights & Biases."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` follows WANDB_MODE if set; else online if you are logged in, and offline if not."""
    project: WandbName | None = None
    """The W&B project. Unless set, WANDB_PROJECT, or else `outlast`."""
    entity: WandbName | None = None
    """The W&B team. Unless set, WANDB_ENTITY, or else your default one."""
    name: str | None = None
    """The run's name in W&B. Unless set, WANDB_NAME, or else the name of its folder."""
    id_suffix: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,32}$")] | None = None
    """Added to the run's id in W&B, which never takes the id of a deleted run again."""
    drain_seconds: PositiveAmount = Field(30.0, le=3600)
    """How long the end of a run waits for W&B to catch up."""


class Prometheus(Section):
    """Where and whether the run serves metrics to Prometheus."""

    port: Annotated[Positive, Field(le=65535)] | None = None
    """Serves metrics on this port of the supervisor's host. Unless set, nothing is served."""
    address: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. The metrics need no password, so the default is loopback."""
