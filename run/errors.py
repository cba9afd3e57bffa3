"""The errors that are a user's to mend."""


class UserError(Exception):
    """Bad usage, settings or input. Shown as a message with no traceback, and never retried."""


class CannotList(UserError, OSError):
    """A folder could not be listed.

    It is a UserError so that a command shows it, and an OSError so that a run treats it like any
    other trouble with storage.
    """
