"""The record of one thing that happened to one node. Its fields are a stored format."""

from typing import Annotated, Literal

import msgspec

from ...run.journal.causes import Cause

# This is strict because names end up on sbatch's command line.
NODE_NAME = r"\A[A-Za-z0-9][A-Za-z0-9._-]{0,252}\Z"
# Whether it is an instant or a length, this limit keeps every date printable.
MOST_SECONDS = 10**10

type Seconds = Annotated[float, msgspec.Meta(ge=0, le=MOST_SECONDS)]

# strike:  an unexplained crash or hang that began on the node
# suspect: evidence that is worth two strikes: slowness, or a NaN that stayed with the node
# exclude: hardware evidence, a suspect without which the work ran well, or a person's decision
# clear:   the run's strikes against the node proved to be software's fault
# return:  the lost node, or the port that had failed `check`, came back
# seen:    these are the node's GPUs now
# pass:    the node passed a health check
# forgive: everything before is forgotten
RecordKind = Literal["strike", "suspect", "exclude", "clear", "return", "seen", "pass", "forgive"]


class NodeRecord(msgspec.Struct, frozen=True):
    """One event in a node's history. `RecordKind` lists what can happen."""

    kind: RecordKind
    node: Annotated[str, msgspec.Meta(pattern=NODE_NAME)]
    time: Seconds
    """Unix time."""
    cause: Cause = "none"
    evidence: tuple[str, ...] = ()
    source: str = ""
    """The run's directory, or the user who made the record."""
    seconds: Seconds | Literal["auto", "forever"] = "auto"
    """How long a strike or exclusion lasts. An exclusion's `auto` is longer with each offence."""
    since: Seconds = 0.0
    """A clear voids the strikes from this time on, and a return voids the exclusion."""
    gpus: tuple[str, ...] = ()
    """The UUIDs of the node's GPUs, by which a replaced machine is told from its namesake."""
    check: str = ""
    """For an exclusion, the health check that found the fault, and that would find it again."""
    work: str = ""
    """For a strike and what rests on it, a digest of the code and settings that were running."""
    rank: int | None = None
    step: int | None = None
    version: Literal[1] = 1
