"""Whether a run may use Transformer Engine. Ranks must know before they import Megatron."""

from .schema import Settings

# Set by the agent, because its ranks import before they are given their settings.
WITHOUT_ENGINE = "OUTLAST_WITHOUT_ENGINE"

HOW_TO_INSTALL = (
    "In a clone of Outlast, run: pip install '.[transformer-engine]' && scripts/install-engine"
)


def may_use_engine(settings: Settings) -> bool:
    """`auto` leaves it out in fp32, for which it has no fused attention."""
    train = settings.train
    return train.kernels == "transformer_engine" or (
        train.kernels == "auto" and train.precision != "fp32"
    )
