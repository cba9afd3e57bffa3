"""A rank that an agent started, to train Outlast's own model."""

import os
import sys
from importlib import import_module

from ...run.link.messages import DEVICE
from ...run.settings.kernels import WITHOUT_ENGINE
from ..engine import hide_engine, load_engine
from .joining import connect, report_failure, take_place, wait_for_the_end

# Megatron leaves these until it builds a model, when every second is downtime.
_LATE_IMPORTS = (
    "megatron.core.models.mimo",
    "megatron.core.models.gpt.experimental_attention_variant_module_specs",
    "megatron.core.ssm.gated_delta_net.common",
)


def import_training(device: str, engine: bool = True) -> None:
    """`engine` is whether the run may use Transformer Engine."""
    # Megatron imports it wherever it is installed, which is a twentieth of a cold start.
    sys.modules["wandb"] = None  # type: ignore[assignment]
    if device == "cpu":
        import_module("..cpu", __package__).adapt_megatron()
    elif engine:
        load_engine()  # a fault is raised by choose_kernels, once the rank has a place to report it
    else:
        hide_engine()
    for module in ("..rank", *_LATE_IMPORTS):
        import_module(module, __package__)


def main() -> None:
    link = connect()
    try:
        device, engine = os.environ[DEVICE], WITHOUT_ENGINE not in os.environ
        settings = take_place(link, lambda: import_training(device, engine))
        from torch.distributed import rendezvous

        from ..rank import train
        from ..watch.probe import watch

        store, _, _ = next(rendezvous("env://"))
        train(settings, link, store, watch(link, settings))
    except Exception as error:
        report_failure(link, error)
    wait_for_the_end()


if __name__ == "__main__":
    main()
