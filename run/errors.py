"""The errors that are a user's to mend."""


class UserError(Exception):
    """Bad usage, settings or input. Shown as a message with no traceback, and never retried."""


class CannotList(UserError, OSError):
    """Both, since a command shows it and a run treats it like any other trouble with storage."""
