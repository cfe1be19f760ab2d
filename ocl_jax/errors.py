"""The one exception that the command line shows without a traceback."""

__all__ = ["UserError"]


class UserError(Exception):
    """A problem that the user can fix. The message is one line that names the cause."""
