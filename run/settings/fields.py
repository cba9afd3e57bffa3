"""The building blocks of the schema."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

LARGEST = 10**12
SMALLEST_POSITIVE = 1e-30
_PATH_MAX, _NAME_MAX = 4096, 255
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*:/")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


def _refuse_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _refuse_absurd(number: float) -> float:
    if number > LARGEST:
        raise ValueError(f"should be at most {LARGEST:,}")
    if 0 < number < SMALLEST_POSITIVE:
        raise ValueError(f"should not lie between 0 and {SMALLEST_POSITIVE}")
    return number


def absolute(path: str) -> str:
    if not path or "\0" in path:
        raise ValueError("should be a path")
    if _URL.match(path):  # as a path, s3://bucket/x would be a new folder named `s3:`
        raise ValueError("should be on a mounted file system, not a URL")
    try:
        full = Path(path).expanduser().absolute()
    except RuntimeError:
        raise ValueError("should name a home folder that exists") from None
    if len(bytes(full)) >= _PATH_MAX or any(len(p) > _NAME_MAX for p in bytes(full).split(b"/")):
        raise ValueError("should be short enough for a path")
    return str(full)


_NUMBER = BeforeValidator(_refuse_boolean), AfterValidator(_refuse_absurd)
Count = Annotated[int, Field(ge=0), *_NUMBER]
Positive = Annotated[int, Field(ge=1), *_NUMBER]
Amount = Annotated[float, Field(ge=0), *_NUMBER]
PositiveAmount = Annotated[float, Field(gt=0), *_NUMBER]
Fraction = Annotated[float, Field(ge=0, lt=1), *_NUMBER]
AbsolutePath = Annotated[str, AfterValidator(absolute)]
Auto = Literal["auto"]
