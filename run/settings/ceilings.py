"""Values far above any real run's, past which arithmetic overflows or planning never ends.

Every other number is limited by its type, in fields.py.
"""

from collections.abc import Iterator

from .schema import Settings

CEILINGS = {
    "model.layers": 1024,
    "model.hidden": 1_000_000,
    "model.ffn": 10_000_000,
    "model.heads": 4096,
    "model.vocab": 10_000_000,
    "train.steps": 1_000_000_000,
    "train.seq_len": 100_000_000,
    "train.global_batch": 1_000_000,
    "cluster.nodes": 50_000,
    "cluster.spares": 4096,
    "cluster.ranks_per_node": 128,
}
# poll(2) takes its timeout as 32 bits of milliseconds, which is 24 days.
MAX_SECONDS = 1_000_000


def exceeded_ceilings(settings: Settings) -> list[str]:
    return [
        f"{key}={value}: should be at most {ceiling:,}."
        for key, value in _numbers(settings)
        if value
        > (ceiling := MAX_SECONDS if key.endswith("_seconds") else CEILINGS.get(key, value))
    ]


def _numbers(settings: Settings) -> Iterator[tuple[str, float]]:
    for name, section in settings.model_dump().items():
        for key, value in section.items() if isinstance(section, dict) else ():
            if isinstance(value, int | float):
                yield f"{name}.{key}", value
