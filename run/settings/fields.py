"""The building blocks of the schema."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from ..system.paths import absolute

LARGEST = 10**12
SMALLEST_POSITIVE = 1e-30


class Section(BaseModel):
    """A group of settings. It cannot be changed, and refuses keys that it does not know."""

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


# A field cannot tighten one of these bounds: of two of a kind, pydantic keeps only the type's.
_NUMBER = BeforeValidator(_refuse_boolean), AfterValidator(_refuse_absurd)
Count = Annotated[int, Field(ge=0), *_NUMBER]
Positive = Annotated[int, Field(ge=1), *_NUMBER]
Amount = Annotated[float, Field(ge=0), *_NUMBER]
PositiveAmount = Annotated[float, Field(gt=0), *_NUMBER]
Ratio = Annotated[float, Field(gt=1), *_NUMBER]
Fraction = Annotated[float, Field(ge=0, lt=1), *_NUMBER]
AbsolutePath = Annotated[str, AfterValidator(absolute)]
Auto = Literal["auto"]
