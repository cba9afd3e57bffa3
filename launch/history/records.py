"""One thing that happened to one node."""

from typing import Annotated, Literal

import msgspec

from ...run.causes import Cause

# Names end up on sbatch's command line.
NODE_NAME = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,252}\Z"
# As an instant or a length, this keeps every date printable.
MOST_SECONDS = 10**10

type Seconds = Annotated[float, msgspec.Meta(ge=0, le=MOST_SECONDS)]

# strike:  an unexplained crash or hang that began on the node
# exclude: hardware evidence, or a person's decision
# clear:   the run's strikes against the node proved to be software's fault
# pass:    the node passed a health check
# forgive: everything before is forgotten
Kind = Literal["strike", "exclude", "clear", "pass", "forgive"]


class Record(msgspec.Struct, frozen=True):
    kind: Kind
    node: Annotated[str, msgspec.Meta(pattern=NODE_NAME)]
    time: Seconds
    """Unix time."""
    cause: Cause = "none"
    evidence: tuple[str, ...] = ()
    source: str = ""
    """The run's directory, or the user who made the record."""
    seconds: Seconds | Literal["auto", "forever"] = "auto"
    """How long an exclusion lasts. `auto` is longer with each offence."""
    since: Seconds = 0.0
    """A clear voids the strikes from this time on."""
    version: Literal[1] = 1
