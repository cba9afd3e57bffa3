"""`model.family`: a built-in family's name, or a user's spec, which is stored as data."""

from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from ..errors import UserError
from ..families import BUILT_IN, ModelSpec
from ..user_code.loading import load_class
from ..user_code.references import absolute_reference


def _validate(value: Any) -> str | ModelSpec:
    if isinstance(value, dict):
        return ModelSpec.from_data(value)
    if isinstance(value, ModelSpec) or (isinstance(value, str) and value in BUILT_IN):
        return value
    raise ValueError(
        f"is not supported. The families are {', '.join(BUILT_IN)}, and your own spec as "
        "`path/file.py:Class` (docs/extending.md)"
    )


def _serialise(family: str | ModelSpec) -> Any:
    return family if isinstance(family, str) else family.as_data()


Family = Annotated[str | ModelSpec, PlainValidator(_validate), PlainSerializer(_serialise)]


def with_users_spec(tree: dict[str, Any]) -> dict[str, Any]:
    """Runs the file or module that `model.family` names, and puts its spec in the name's place.

    Only the settings that a user starts or plans a run with pass through here. What reads a run's
    stored settings, such as a teammate's `outlast report`, therefore runs none of the user's code.
    """
    model = tree.get("model")
    if not isinstance(model, dict):
        return tree
    family, setting = model.get("family"), "model.family"
    try:
        if isinstance(family, str) and (":" in family or family.endswith(".py")):
            setting += f"={family}"
            family = load_class(absolute_reference(family), ModelSpec, "model.family").stated()
        if isinstance(family, dict):
            return tree | {"model": model | {"family": ModelSpec.from_data(family)}}
    except ValueError as error:
        raise UserError(f"{setting}: {error}") from None
    return tree
