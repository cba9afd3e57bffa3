import re


def natural_order(name: str) -> list[tuple[int, str]]:
    """A key that sorts gpu2 before gpu10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [(int(part), "") if index % 2 else (0, part) for index, part in enumerate(parts)]
