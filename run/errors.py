class UserError(Exception):
    """Bad usage, settings or input. Shown as a message with no traceback, and never retried."""
