"""Whether a run trains on GPUs or on the CPU."""

from ..errors import UserError
from ..link.messages import Device
from ..settings import Settings
from ..text import plural


def choose_device(settings: Settings, gpus_per_node: int) -> tuple[Device, str | None]:
    """Gives the device, and a notice where the CPU stands in for missing GPUs."""
    train, wanted = settings.train, settings.cluster.ranks_per_node
    if train.device == "cpu":
        return "cpu", None
    if gpus_per_node >= wanted:
        return "cuda", None
    shortage = f"each node needs {plural(wanted, 'GPU')} and has {gpus_per_node}"
    for key, value, way_out in [
        ("device", "cuda", "cpu"),
        ("kernels", "transformer_engine", "torch"),
        ("precision", "fp8", "bf16"),
    ]:
        if getattr(train, key) == value:
            raise UserError(
                f"train.{key}={value}: {shortage}. Without GPUs, try train.{key}={way_out}."
            )
    return "cpu", f"training on the CPU: {shortage}"
