"""The failures whose cause a rank knows for itself."""

import traceback

from ..run.errors import UserError
from ..run.journal.causes import Cause
from ..run.link.messages import Failed
from ..run.system.outages import is_an_outage


class KnownFailure(Exception):
    """A failure that needs no diagnosis. The arguments are those of the message `Failed`."""

    def __init__(self, cause: Cause, text: str, final: bool = False, collateral: bool = False):
        super().__init__(text)
        self.message = Failed(text, cause, final, collateral)


def describe_failure(error: BaseException) -> Failed:
    """Gives the message that tells the agent of an exception."""
    if isinstance(error, KnownFailure):
        return error.message
    if isinstance(error, UserError) and is_an_outage(error):
        return Failed(str(error), "storage")
    if isinstance(error, UserError):
        return Failed(str(error), "user_error", final=True)
    return Failed("".join(traceback.format_exception(error)))
